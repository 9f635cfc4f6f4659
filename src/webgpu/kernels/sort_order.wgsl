// What a sort moves. The position settles ties, which makes the sort stable.

struct Entry {
  key: Value_$key,
  position: i32,
}

fn goes_before(a: Entry, b: Entry) -> bool {
  return select(less_$key(a.key, b.key), bitcast<u32>(a.position) < bitcast<u32>(b.position),
                equal_$key(a.key, b.key));
}
