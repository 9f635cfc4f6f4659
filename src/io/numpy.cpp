// An .npz file is a zip archive of .npy files.

#include <algorithm>
#include <set>

#include "io/formats.hpp"
#include "io/npy_header.hpp"
#include "io/reject.hpp"
#include "io/text.hpp"
#include "io/zip.hpp"

namespace tenfuse::io {
namespace {

constexpr std::string_view kNpyEnding = ".npy";

Shape reversed(Shape shape) {
  std::ranges::reverse(shape);
  return shape;
}

/// `numpy.save` may be called again on an open file. Anything else after an array means that its
/// header, or its length, has been damaged.
void check_what_follows(const Read& read, const npy::Header& header) {
  if (header.trailing_bytes == 0) return;
  std::string start(std::min<int64_t>(header.trailing_bytes, std::ssize(npy::kMagic)), '\0');
  read(start.data(), std::ssize(start));
  if (start == npy::kMagic) return;
  reject("it has data after its array: ", header.trailing_bytes, " bytes more than the shape ",
         header.array.shape, " takes");
}

Tensor read_one(const Read& read, int64_t file_bytes, const LoadOptions& options) {
  const npy::Header header = npy::read_header(read, file_bytes);
  const Tensor x = read_array(header.array, read, options);
  check_what_follows(read, header);
  if (!header.fortran_order) return x;
  return {x.storage(), x.dtype(), x.shape(), reversed(contiguous_strides(reversed(x.shape())))};
}

void check_members(const std::vector<zip::Member>& members, const LoadOptions& options) {
  const auto is_pickle = [](const zip::Member& member) {
    return member.name.ends_with("data.pkl");
  };
  if (std::ranges::any_of(members, is_pickle)) {
    reject("it is a PyTorch checkpoint, and so a pickle", kPickleAdvice);
  }
  const auto is_npy = [](const zip::Member& member) { return has_ending(member.name, kNpyEnding); };
  if (!members.empty() && std::ranges::none_of(members, is_npy)) {
    reject("it is a zip archive with no .npy file in it; unpack it first");
  }
  int64_t decompressed = 0;
  for (const zip::Member& member : members) {
    if (!is_utf8(member.name))
      reject("the name of its member ", in_quotes(member.name), " is not UTF-8");
    if (member.is_deflated && (decompressed += member.bytes) > options.max_decompressed_bytes) {
      reject("it expands to more than ", options.max_decompressed_bytes,
             " bytes; raise max_decompressed_bytes if that is expected");
    }
  }
}

}  // namespace

Tensor read_npy(const platform::InputFile& file, Device device, const LoadOptions& options) {
  int64_t offset = 0;
  const auto read = [&](void* data, int64_t bytes) {
    file.read(offset, data, bytes);
    offset += bytes;
  };
  return read_one(read, file.size(), options).to(device);
}

void write_npy(const std::string& path, const Tensor& tensor) {
  platform::AtomicFile file("save", path);
  file.write(npy::format_header(tensor.dtype(), tensor.shape()));
  file.write(HostBytes(tensor).view());
  file.commit();
}

FileContents read_npz(const platform::InputFile& file, Device device, const LoadOptions& options) {
  zip::Reader reader(file);
  check_members(reader.members(), options);
  FileContents contents;
  std::set<std::string> names;
  for (const zip::Member& member : reader.members()) {
    std::string name = member.name;
    if (has_ending(name, kNpyEnding)) name.resize(name.size() - kNpyEnding.size());
    if (!names.insert(name).second) reject("it holds ", in_quotes(name), " twice");
    within("its member " + in_quotes(member.name), [&] {
      reader.open(member);
      const auto read = [&](void* data, int64_t bytes) { reader.read(data, bytes); };
      try {
        contents.tensors.emplace_back(name, read_one(read, member.bytes, options).to(device));
      } catch (const UnsupportedEntry& why) {
        contents.left_out[name] = why.what();
      }
      // The checksum tells a member of another kind from a damaged one.
      reader.close();
    });
  }
  return contents;
}

void write_npz(const std::string& path, const NamedTensors& tensors, bool compress) {
  platform::AtomicFile file("save", path);
  zip::Writer archive(file, compress);
  for (const auto& [name, tensor] : tensors) {
    archive.add(name + std::string(kNpyEnding), npy::format_header(tensor.dtype(), tensor.shape()),
                HostBytes(tensor).view());
  }
  archive.finish();
  file.commit();
}

}  // namespace tenfuse::io
