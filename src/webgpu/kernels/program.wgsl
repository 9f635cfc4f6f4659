// Joins a generated `evaluate` to its tensors. `apply` serves `width` neighbours along the last
// axis: one, or four in a wide kernel.

#if wide
alias Accumulator = Quad_$accumulator;

fn run_from(at: Place) -> Run { return Run(at, vec4(1u, 0u, 0u, 0u), 4u); }

fn neighbour(at: Place, distance: u32) -> Place {
  var place = at;
  place[0].x += distance;
  return place;
}

#each sums
var<private> sum_$name: Quad_$type;
#end

fn apply(at: Place, accumulator: Accumulator) {
#each inputs
#if given
  let $name = accumulator;
#else
#if position
  let $name = Quad_i64(
#for element in 4
      locate_wide(args.$name, args.${name}_high, neighbour(at, $element)),
#end
  );
#else
  let $name = read_$name(run_from(at));
#end
#end
#end
#for element in 4
  let results$element = evaluate(
#each inputs
      $name[$element],
#end
  );
#each sums
  sum_$name[$element] = ${combine}_$type(sum_$name[$element], results$element.$name);
#end
#end
#each outputs
  write_$name(run_from(at),
              Quad_$type(results0.$name, results1.$name, results2.$name, results3.$name));
#end
}

fn start_sums() {
#each sums
  sum_$name = Quad_$type($identity, $identity, $identity, $identity);
#end
}

// Stores what this thread has reduced since `start_sums`, as partial results.
fn store_sums(at: Place) {
#each sums
  write_$name(run_from(at), sum_$name);
#end
}

#else
alias Accumulator = Value_$accumulator;

#each sums
var<private> sum_$name: Value_$type;
#end

fn apply(at: Place, accumulator: Accumulator) {
  let results = evaluate(
#each inputs
#if given
      accumulator,
#else
#if position
      locate_wide(args.$name, args.${name}_high, at),
#else
      get_$name(at),
#end
#end
#end
  );
#each sums
  sum_$name = ${combine}_$type(sum_$name, results.$name);
#end
#each outputs
  put_$name(at, results.$name);
#end
}

fn start_sums() {
#each sums
  sum_$name = $identity;
#end
}

fn store_sums(at: Place) {
#each sums
  put_$name(at, sum_$name);
#end
}
#end
