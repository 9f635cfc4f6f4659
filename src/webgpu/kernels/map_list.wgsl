// One program over several `maps`. A workgroup takes a run of one of them, which is a row if the
// outputs are `sums`. WGSL cannot index bindings, so each access switches over the maps.

struct Arguments {
  // For each map: its first workgroup, its elements, those of a run, and each tensor's offset.
  table: array<vec4<u32>, $table_quads>,
#each scalars
  $name: vec2<u32>,
#end
  workgroups: u32,
}

@group(0) @binding(0) var<uniform> args: Arguments;

#each bindings
#if shared
@group(0) @binding($binding) var<storage, $access> ${name}_memory: array<u32>;
#else
@group(0) @binding($binding) var<storage, $access> ${name}_$map: array<Packed_$bytes>;
#end
#end

fn table_word(entry: u32, word: u32) -> u32 {
  let index = entry * $entry_words + word;
  return args.table[index >> 2u][index & 3u];
}

#each tensors
#if shared
fn read_$name(entry: u32, at: u32) -> Quad_$type {
  let byte = table_word(entry, $word) * $bytes;
  return Quad_$type(decode_$dtype(${name}_memory[byte >> 2u] >> ((byte & 3u) * 8u)));
}
#else
fn load_$name(entry: u32, at: u32) -> Packed_$bytes {
  let index = (table_word(entry, $word) + at) >> 2u;
  var bits = Packed_$bytes();
  switch entry {
#for map in maps
    case ${map}u: { bits = ${name}_$map[index]; }
#end
    default: {}
  }
  return bits;
}

fn read_$name(entry: u32, at: u32) -> Quad_$type {
  let words = spread_$bytes(load_$name(entry, at));
  return Quad_$type(decode_$dtype(words.x), decode_$dtype(words.y), decode_$dtype(words.z),
                    decode_$dtype(words.w));
}
#end
#end

#each outputs
// What lies past the tensor's end keeps its bits. Every map's tensors are aligned, so no other
// thread writes those.
fn write_$name(entry: u32, at: u32, present: vec4<bool>, quad: Quad_$type) {
  let index = (table_word(entry, $word) + at) >> 2u;
  let mask = join_$bytes(select(vec4(0u), vec4(0xffffffffu >> (32u - 8u * $bytes)), present));
  let bits = mask & join_$bytes(vec4(encode_$dtype(quad.x), encode_$dtype(quad.y),
                                     encode_$dtype(quad.z), encode_$dtype(quad.w)));
  switch entry {
#for map in maps
    case ${map}u: { ${name}_$map[index] = bits | (${name}_$map[index] & ~mask); }
#end
    default: {}
  }
}
#end

#each sums
var<workgroup> totals_$name: array<f32, $threads>;
#end

@compute @workgroup_size($threads)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) count: vec3<u32>,
        @builtin(local_invocation_index) thread: u32) {
  let workgroup = id.y * count.x + id.x;
  if workgroup >= args.workgroups { return; }
  var entry = 0u;
  while entry + 1u < $maps && table_word(entry + 1u, 0u) <= workgroup { entry++; }
  let run = workgroup - table_word(entry, 0u);
  let start = run * table_word(entry, 2u);
  let end = min(start + table_word(entry, 2u), table_word(entry, 1u));

#each sums
  var sum_$name = $identity;
#end
  for (var at = start + 4u * thread; at < end; at += 4u * $threads) {
    let present = vec4(at) + vec4(0u, 1u, 2u, 3u) < vec4(end);
#each inputs
    let $name = read_$owner(entry, at);
#end
#for element in 4
    let results$element = evaluate(
#each inputs
        $name[$element],
#end
    );
#each sums
    sum_$name = ${combine}_f32(sum_$name, select($identity, results$element.$name, present[$element]));
#end
#end
#each outputs
    write_$name(entry, at, present,
                Quad_$type(results0.$name, results1.$name, results2.$name, results3.$name));
#end
  }

#each sums
  totals_$name[thread] = sum_$name;
  for (var half = u32($threads) / 2u; half > 0u; half /= 2u) {
    workgroupBarrier();
    if thread < half {
      totals_$name[thread] = ${combine}_f32(totals_$name[thread], totals_$name[thread + half]);
    }
  }
  if thread == 0u { ${name}_memory[table_word(entry, $word) + run] = encode_float32(totals_$name[0]); }
#end
}
