#include "webgpu/text_template.hpp"

#include "support/assertions.hpp"
#include "tenfuse/error.hpp"

namespace tenfuse::webgpu {
namespace {

Scope example() {
  return {.words = {{"count", "2"}, {"off", "0"}, {"a_on", "1"}},
          .lists = {{"items", {{.words = {{"count", "x"}}}, {.words = {{"count", "y"}}}}}}};
}

TEST(TextTemplate, InnerWordsHideOuterOnes) {
  EXPECT_EQ(expand("#each items\n${count}_$off\n#end\n$count", example()), "x_0\ny_0\n2\n");
}

TEST(TextTemplate, DirectivesNest) {
  const char* text =
      "#for s in a b\n#if ${s}_on\n#for i in count\n$s$i\n#end\n#else\nno\n#end\n#end";
  EXPECT_EQ(expand(text, example()), "a0\na1\nno\n");
}

TEST(TextTemplate, MistakesAreNamed) {
  EXPECT_FAILS(InvalidArgument, expand("$absent", example()), "absent");
  EXPECT_FAILS(InvalidArgument, expand("#if off\n", example()), "no #end");
  EXPECT_FAILS(InvalidArgument, expand("#while off\n#end", example()), "not a directive");
}

}  // namespace
}  // namespace tenfuse::webgpu
