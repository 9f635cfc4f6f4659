#include "io/files.hpp"

#include <gmock/gmock.h>
#include <zlib.h>

#include "tenfuse/tenfuse.hpp"

namespace tenfuse::test {
namespace {

using namespace std::string_literals;

std::string little_endian(uint64_t value) {
  std::string bytes;
  for (int shift = 0; shift < 64; shift += 8) bytes += static_cast<char>(value >> shift);
  return bytes;
}

std::string safetensors(const std::string& header, const std::string& data = "") {
  return little_endian(header.size()) + header + data;
}

std::string entry(const std::string& dtype, const std::string& shape, const std::string& offsets) {
  return R"({"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
}

std::string one_tensor(const std::string& entry, size_t bytes) {
  return safetensors(R"({"x":)" + entry + "}", std::string(bytes, '\0'));
}

using Safetensors = Files;

TEST_F(Files, TheNameChoosesTheFormatAndTheContentTellsIt) {
  const Tensor x = Inputs().normal({3, 5});
  for (const char* ending : {".npy", ".npz", ".safetensors", ".safetensors.index.json"}) {
    save(path + ending, x);
    fs::rename(path + ending, path);
    EXPECT_TRUE(same_bits(load_tensor(path), x)) << ending;
    EXPECT_TRUE(same_bits(load(path).at("arr_0"), x)) << ending;
  }
  EXPECT_FAILS(InvalidArgument, save(path + ".npy", {}), "file.npy", "one tensor");
}

TEST_F(Files, AnNpzKeepsTheOrderGiven) {
  save_in_order(path + ".NPZ", {{"b", ones({1})}, {"a", ones({2})}});
  const NamedTensors loaded = load_contents(path + ".NPZ").tensors;
  ASSERT_EQ(loaded.size(), 2);
  EXPECT_EQ(loaded[0].first, "b");
  EXPECT_TRUE(has_values(loaded[1].second, {1, 1}));
  EXPECT_FAILS(InvalidArgument, save_in_order(path, {{"a", ones({1})}, {"a", ones({1})}}), "two");
}

TEST_F(Safetensors, LoadedTensorsOwnTheirValues) {
  save(path, {{"x", ones({5000})}});
  const Tensor x = load_tensor(path);
  holding("");
  EXPECT_TRUE(has_values(sum(x), {5000}));
}

TEST_F(Safetensors, ATensorOfAnotherDTypeIsNamedAndTheRestLoads) {
  holding(safetensors(R"({"scale":)" + entry("F8_E8M0", "[1]", "[0,1]") + R"(,"x":)" +
                          entry("I16", "[1]", "[1,3]") + "}",
                      "\x7f\xfe\xff"));
  testing::internal::CaptureStderr();
  const TensorMap loaded = load(path);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("left out \"scale\""));
  ASSERT_EQ(loaded.size(), 1);
  EXPECT_TRUE(has_values(loaded.at("x"), {-2}));
  EXPECT_THAT(load_contents(path).left_out.at("scale"), testing::HasSubstr("F8_E8M0"));
}

TEST_F(Safetensors, KeepsEveryDTypeShapeAndLayout) {
  TensorMap tensors = {{"empty", empty({0, 3})}, {"scalar", full({}, 2.5)}, {"ü \"\n", ones({1})}};
  for (const DType dtype : kAllDTypes)
    tensors[std::string(name(dtype))] = Inputs(dtype).normal({3, 5});
  for (const Layout layout : kLayouts) {
    tensors[std::string(name(layout))] = Inputs().normal({3, 5}, {.layout = layout});
  }
  const Metadata metadata = {{"format", "pt"}, {"note", "a \"quoted\" line\n"}};
  save(path, tensors, metadata);
  const TensorMap loaded = load(path);
  ASSERT_EQ(loaded.size(), tensors.size());
  for (const auto& [key, tensor] : tensors) EXPECT_TRUE(same_bits(loaded.at(key), tensor)) << key;
  EXPECT_EQ(load_metadata(path), metadata);
}

TEST_F(Safetensors, WritesTheFormatsLayout) {
  save(path, {{"x", asarray({1.F}, {.requires_grad = true})}});
  const std::string bytes = contents();
  const size_t header_size = bytes.size() - 12;
  EXPECT_EQ(bytes.substr(0, 8), little_endian(header_size));
  EXPECT_EQ(header_size % 8, 0);
  for (const char* part : {R"("dtype":"F32")", R"("shape":[1])", R"("data_offsets":[0,4])"}) {
    EXPECT_NE(bytes.find(part), std::string::npos) << part;
  }
  EXPECT_EQ(bytes.substr(8 + header_size), "\0\0\x80\x3f"s);
}

TEST_F(Safetensors, EqualValuesGiveEqualBytes) {
  const Tensor x = Inputs().normal({3, 5}, {.layout = Layout::Transposed});
  save(path, {{"x", x}});
  const std::string first = contents();
  save(path, {{"x", contiguous(x)}});
  EXPECT_EQ(contents(), first);
}

TEST_F(Safetensors, HoldsNoTensors) {
  save(path, {});
  EXPECT_TRUE(load(path).empty());
  EXPECT_TRUE(load_metadata(path).empty());
}

TEST_F(Safetensors, ReadsUnalignedDataAnEmptyTensorAndEmptyMetadata) {
  holding(safetensors(R"({"__metadata__":{},"float":)" + entry("F32", "[1]", "[1,5]") +
                          R"(,"none":)" + entry("I64", "[2,0]", "[1,1]") + R"(,"byte":)" +
                          entry("U8", "[]", "[0,1]") + "} ",
                      "\x07\0\0\x80\x3f"s));
  const TensorMap loaded = load(path);
  EXPECT_TRUE(has_values(loaded.at("float") + 1, {2}));
  EXPECT_TRUE(has_values(loaded.at("byte"), {7}));
  EXPECT_EQ(loaded.at("none").shape(), (Shape{2, 0}));
  EXPECT_TRUE(load_metadata(path).empty());
}

TEST_F(Safetensors, AnyByteOtherThanZeroIsTrue) {
  holding(safetensors(R"({"x":)" + entry("BOOL", "[3]", "[0,3]") + "}", "\0\1\xff"s));
  EXPECT_TRUE(has_values(sum(load(path).at("x")), {2}));
}

TEST_F(Safetensors, DamageIsAFormatErrorThatNamesTheFileBeforeAnyLargeAllocation) {
  const std::string damaged[] = {
      "",
      "short",
      little_endian(uint64_t{1} << 40) + "{}",
      little_endian(UINT64_MAX) + "{}",
      safetensors("not json"),
      safetensors("[]"),
      safetensors(std::string(100'000, '[')),
      safetensors(R"({"x":)" + std::string(100'000, '[') + std::string(100'000, ']') + "}"),
      safetensors(R"({"__metadata__":{"a":1}})"),
      safetensors(R"({"__metadata__":[]})"),
      one_tensor("3", 0),
      one_tensor(R"({"dtype":"F32"})", 0),
      one_tensor(entry("F4", "[8]", "[4,0]"), 4),
      one_tensor(entry("F4", "[8]", "[0,4]"), 3),
      one_tensor(entry("F32", "[1]", "[0,4]"), 3),
      one_tensor(entry("F32", "[2]", "[0,4]"), 4),
      one_tensor(entry("F32", "[1]", "[4,0]"), 4),
      one_tensor(entry("F32", "[1]", "[-4,0]"), 4),
      one_tensor(entry("F32", "[1]", "[0]"), 4),
      one_tensor(entry("F32", "[-1,-1]", "[0,4]"), 4),
      one_tensor(entry("F32", "[1.5]", "[0,4]"), 4),
      one_tensor(entry("F32", "1", "[0,4]"), 4),
      one_tensor(entry("F32", "[1,1,1,1,1,1,1,1,1,1,1,1,1]", "[0,4]"), 4),
      one_tensor(entry("F32", "[1000000000]", "[0,4000000000]"), 4),
      one_tensor(entry("U8", "[4294967296,4294967296]", "[0,0]"), 0),
      one_tensor(entry("U8", "[18446744073709551615]", "[1,0]"), 1),
      safetensors(
          R"({"a":)" + entry("U8", "[2]", "[0,2]") + R"(,"b":)" + entry("U8", "[2]", "[1,3]") + "}",
          "abc")};
  reset_stats();
  for (const std::string& bytes : damaged) {
    EXPECT_FAILS(FormatError, load(holding(bytes)), "load: ", path) << bytes.substr(0, 120);
  }
  EXPECT_LT(stats().peak_bytes - stats().live_bytes, 1 << 20);
}

TEST_F(Safetensors, EveryTruncationIsAFormatError) {
  save(path, {{"a", ones({3})}, {"b", ones({2}, {DType::Int8})}});
  const std::string whole = contents();
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_FAILS(FormatError, load(holding(whole.substr(0, size))), path) << size << " bytes";
  }
}

TEST_F(Safetensors, APathThatCannotBeUsedIsNamed) {
  const std::string nowhere = folder + "/missing/file";
  EXPECT_FAILS(InvalidArgument, load(nowhere), nowhere, "No such file");
  EXPECT_FAILS(InvalidArgument, load(folder), folder);
  EXPECT_FAILS(InvalidArgument, save(nowhere, {}), nowhere, "No such file");
  EXPECT_FAILS(InvalidArgument, save(folder, {}), folder);
  EXPECT_FAILS(InvalidArgument, check_writable(nowhere), nowhere);
  check_writable(path);
  EXPECT_EQ(file_count(), 0);
}

TEST_F(Safetensors, WhatCannotBeSavedLeavesTheOldFileAndNothingElse) {
  holding("old");
  check_writable(path);
  EXPECT_FAILS(InvalidArgument, save(path, {{"a", ones({1})}, {"b", Tensor()}}));
  EXPECT_FAILS(InvalidArgument, save(path, {{"__metadata__", ones({1})}}), "__metadata__");
  EXPECT_FAILS(InvalidArgument, save(path, {{"\xff", ones({1})}}), "UTF-8");
  EXPECT_EQ(contents(), "old");
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Safetensors, SavingKeepsALinkAndThePermissions) {
  const std::string link = folder + "/link";
  fs::permissions(holding("old"), fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(path, link);
  save(link, {{"x", ones({1})}});
  EXPECT_TRUE(fs::is_symlink(link));
  EXPECT_EQ(load(path).size(), 1);
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Safetensors, SavingFollowsALinkToAFileThatIsNotThereYet) {
  const std::string link = folder + "/link";
  fs::create_symlink("new", link);
  save(link, {{"x", ones({1})}});
  EXPECT_TRUE(fs::is_symlink(link));
  EXPECT_EQ(load(folder + "/new").size(), 1);
  fs::create_symlink("loop", folder + "/loop");
  EXPECT_FAILS(InvalidArgument, check_writable(folder + "/loop"), "cannot write");
}

class Idx : public Files {
 protected:
  std::string gzipped(const std::string& bytes) const {
    gzFile file = gzopen(path.c_str(), "wb");
    gzwrite(file, bytes.data(), bytes.size());
    gzclose(file);
    return contents();
  }

  const std::string matrix = "\0\0\x08\x02\0\0\0\x02\0\0\0\x03\0\1\2\3\4\xff"s;
};

TEST_F(Idx, ReadsPlainAndGzippedFiles) {
  for (const std::string& bytes : {matrix, gzipped(matrix)}) {
    const Tensor x = load_idx(holding(bytes));
    EXPECT_EQ(x.dtype(), DType::UInt8);
    EXPECT_TRUE(equals(x, Array({2, 3}, {0, 1, 2, 3, 4, 255})));
  }
}

TEST_F(Idx, ReadsAFileOfManyBuffers) {
  const Tensor x =
      load_idx(holding(gzipped("\0\0\x08\x01\0\x30\0\x01"s + std::string(0x300001, '\2'))));
  EXPECT_EQ(sum(x).item<int64_t>(), 0x600002);
}

TEST_F(Idx, EveryTruncationIsAFormatError) {
  for (const std::string& whole : {matrix, gzipped(matrix)}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_FAILS(FormatError, load_idx(holding(whole.substr(0, size))), path)
          << size << " of " << whole.size() << " bytes";
    }
  }
}

TEST_F(Idx, DamageIsAFormatErrorBeforeAnyLargeAllocation) {
  const std::string huge = "\0\0\x08\x02\0\1\0\0\0\1\0\0"s;
  std::string bad_checksum = gzipped(matrix);
  bad_checksum[bad_checksum.size() - 8] ^= 1;
  const std::string damaged[] = {"<html>Not found</html>",
                                 "\0\0\x0a\x01\0\0\0\x01\0"s,
                                 "\0\0\x0d\x01\0\0\0\x01\0"s,
                                 "\0\0\x08\x03"s + std::string(12, '\xff'),
                                 "\0\0\x08\x20"s + std::string(128, '\0'),
                                 matrix + "more",
                                 huge,
                                 gzipped(huge),
                                 bad_checksum};
  reset_stats();
  for (const std::string& bytes : damaged) {
    EXPECT_FAILS(FormatError, load_idx(holding(bytes)), path) << testing::PrintToString(bytes);
  }
  EXPECT_LT(stats().peak_bytes - stats().live_bytes, 1 << 20);
  EXPECT_FAILS(InvalidArgument, load_idx(folder + "/missing"), "missing");
}

TEST_F(Idx, GzipMayNotExpandPastTheLimit) {
  const std::string header = gzipped("\0\0\x08\x02\0\2\0\0\0\2\0\1"s);
  fs::resize_file(holding(header), 20'000'000);
  EXPECT_FAILS(FormatError, load_idx(path), path, "expands to more than 17179869184 bytes");
}

}  // namespace
}  // namespace tenfuse::test
