// A launch's arguments and tensors. Every kernel reaches memory through the functions here.
//
// Offsets count elements from the start of a binding. They are unsigned and wrap, which makes
// negative strides work.

// A coordinate on each axis, innermost first: `at[0].x` is the last axis, `at[0].y` the one before.
alias Place = array<vec4<u32>, $axis_groups>;

struct Placement {
  strides: Place,
  offset: u32,
  // In bytes, for a quantized tensor; see blocks.wgsl.
  first_block: u32,
}

// Up to four elements: `at`, `at + spacing`, ...
struct Run {
  at: Place,
  spacing: vec4<u32>,
  count: u32,
}

struct Arguments {
  grid: Place,
#each placements
  $name: Placement,
#end
#each scalars
  $name: vec2<u32>,
#end
#each numbers
  $name: u32,
#end
  workgroups: u32,
}

@group(0) @binding(0) var<uniform> args: Arguments;

// A grid has two dimensions only because one holds at most 65,535 workgroups.
fn workgroup_index(id: vec3<u32>, count: vec3<u32>) -> u32 { return id.y * count.x + id.x; }

// Takes one coordinate off `index`. Most axes of a Place have size 1, and skip the division.
fn take_coordinate(index: ptr<function, u32>, size: u32) -> u32 {
  var coordinate = *index;
  if size == 1u { return 0u; }
  *index = 0u;
  if coordinate >= size {
    *index = coordinate / size;
    coordinate -= *index * size;
  }
  return coordinate;
}

// The `index`th place of `args.grid`, in row-major order.
fn unravel(index: u32) -> Place {
  var rest = index;
  var at = Place();
#for group in axis_groups
#for axis in 4
  at[$group][$axis] = take_coordinate(&rest, args.grid[$group][$axis]);
#end
#end
  return at;
}

fn locate(placement: Placement, at: Place) -> u32 {
  var offset = placement.offset;
#for group in axis_groups
  offset += dot(placement.strides[$group], at[$group]);
#end
  return offset;
}

// The 64-bit offset of a Position input, whose strides come as their low and high words.
fn locate_wide(low: Placement, high: Placement, at: Place) -> Int64 {
  var offset = Int64(low.offset, locate(high, at));
#for group in axis_groups
#for axis in 4
  offset = add_i64(offset, multiply_wide(low.strides[$group][$axis], at[$group][$axis]));
#end
#end
  return offset;
}

#each bindings
@group(0) @binding($binding) var<storage, $access> ${name}_memory: array<$word>;
#end

// An input that is also an output goes through the output's binding, which orders the accesses.
#each tensors

#if packed
// Every run of this tensor is four aligned neighbours, so it moves as one vector.
fn load_quad_$name(offset: u32, spacing: u32, count: u32) -> Quad_$type {
  let words = spread_$bytes(${owner}_memory[offset >> 2u]);
  return Quad_$type(decode_$dtype(words.x), decode_$dtype(words.y), decode_$dtype(words.z),
                    decode_$dtype(words.w));
}

#if written
fn write_$name(run: Run, quad: Quad_$type) {
  ${owner}_memory[locate(args.$name, run.at) >> 2u] = join_$bytes(vec4(
      encode_$dtype(quad.x), encode_$dtype(quad.y), encode_$dtype(quad.z), encode_$dtype(quad.w)));
}
#end

#else
fn load_$name(offset: u32) -> Value_$type {
#if narrow
  let index = offset / (4u / $bytes);
#if written
  return decode_$dtype(atomicLoad(&${owner}_memory[index]) >> ((offset * $bytes * 8u) & 31u));
#else
  return decode_$dtype(${owner}_memory[index] >> ((offset * $bytes * 8u) & 31u));
#end
#else
  return decode_$dtype(${owner}_memory[offset]);
#end
}

// The last of the `count` elements fills the rest of the quad.
fn load_quad_$name(offset: u32, spacing: u32, count: u32) -> Quad_$type {
  let offsets = offset + min(vec4(0u, 1u, 2u, 3u), vec4(count - 1u)) * spacing;
  return Quad_$type(load_$name(offset), load_$name(offsets.y), load_$name(offsets.z),
                    load_$name(offsets.w));
}

fn get_$name(at: Place) -> Value_$type { return load_$name(locate(args.$name, at)); }

#if written
fn store_$name(offset: u32, value: Value_$type) {
#if narrow
  // Other threads own the rest of the word.
  let index = offset / (4u / $bytes);
  let shift = (offset * $bytes * 8u) & 31u;
  atomicAnd(&${owner}_memory[index], ~(((1u << ($bytes * 8u)) - 1u) << shift));
  atomicOr(&${owner}_memory[index], encode_$dtype(value) << shift);
#else
  ${owner}_memory[offset] = encode_$dtype(value);
#end
}

fn put_$name(at: Place, value: Value_$type) { store_$name(locate(args.$name, at), value); }

fn write_$name(run: Run, quad: Quad_$type) {
  let offset = locate(args.$name, run.at);
  let spacing = dot(args.$name.strides[0], run.spacing);
#for element in 4
  if $element < run.count { store_$name(offset + $element * spacing, quad[$element]); }
#end
}
#end
#end

fn read_$name(run: Run) -> Quad_$type {
  return load_quad_$name(locate(args.$name, run.at), dot(args.$name.strides[0], run.spacing),
                         run.count);
}
#end
