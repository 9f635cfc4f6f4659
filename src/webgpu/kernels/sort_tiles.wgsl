// The steps of the bitonic sort that stay within groups of `width` places, in workgroup memory. The
// first launch also numbers each line's places, and fills its padding with keys that stay last.

const TILE: u32 = $tile;

var<workgroup> tile_keys: array<Value_$key, TILE>;
var<workgroup> tile_positions: array<i32, TILE>;

fn highest_i32() -> i32 { return 0x7fffffff; }
fn highest_i64() -> Int64 { return HIGHEST_I64; }

fn entry_at(place: u32) -> Entry { return Entry(tile_keys[place], tile_positions[place]); }

fn set_entry(place: u32, entry: Entry) {
  tile_keys[place] = entry.key;
  tile_positions[place] = entry.position;
}

fn load_entry(index: u32) -> Entry {
  let key = load_keys(args.keys.offset + index);
  if args.is_first == 0u { return Entry(key, load_positions(args.positions.offset + index)); }
  let position = (args.origin + index) & args.position_mask;
  return Entry(select(key, highest_$key(), position > args.last_position), bitcast<i32>(position));
}

// Sorts each pair of places that differ by the bits of `flip`, the highest of which is `top`.
fn exchange(thread: u32, size: u32, top: u32, flip: u32) {
  for (var pair = thread; pair < size / 2u; pair += $threads) {
    let place = pair + (pair & ~(top - 1u));
    let lower = entry_at(place);
    let upper = entry_at(place ^ flip);
    if goes_before(upper, lower) {
      set_entry(place, upper);
      set_entry(place ^ flip, lower);
    }
  }
  workgroupBarrier();
}

@compute @workgroup_size($threads)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) count: vec3<u32>,
        @builtin(local_invocation_index) thread: u32) {
  let index = workgroup_index(id, count);
  if index >= args.workgroups { return; }
  let first = index * TILE;
  let size = min(args.grid[0].x - first, TILE);
  for (var place = thread; place < size; place += $threads) {
    set_entry(place, load_entry(first + place));
  }
  workgroupBarrier();

  let is_first = args.is_first != 0u;
  for (var sorted = select(args.width / 2u, 1u, is_first); sorted < args.width; sorted *= 2u) {
    for (var top = sorted; top != 0u; top /= 2u) {
      exchange(thread, size, top, select(top, 2u * top - 1u, is_first && top == sorted));
    }
  }
  for (var place = thread; place < size; place += $threads) {
    store_keys(args.keys.offset + first + place, tile_keys[place]);
    store_positions(args.positions.offset + first + place, tile_positions[place]);
  }
}
