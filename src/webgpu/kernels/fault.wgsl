// The first bad index leaves its op, its value and the extent, for the host's next read.
fn report(index: Int64, extent: Int64) {
  if atomicExchange(&fault_memory[0], 1u) != 0u { return; }
  atomicStore(&fault_memory[1], args.op);
  atomicStore(&fault_memory[2], index.x);
  atomicStore(&fault_memory[3], index.y);
  atomicStore(&fault_memory[4], extent.x);
  atomicStore(&fault_memory[5], extent.y);
}
