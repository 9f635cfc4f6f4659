// An .npz file is a zip archive of .npy files.

#include <algorithm>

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

Tensor read_one(const Read& read, int64_t file_bytes, const LoadOptions& options) {
  const npy::Header header = npy::read_header(read, file_bytes);
  const Tensor x = read_array(header.array, read, options);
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
  int64_t decompressed = 0;
  for (const zip::Member& member : members) {
    if (!member.name.ends_with(kNpyEnding) || !is_utf8(member.name)) {
      reject("it is a zip archive, but its member ", in_quotes(member.name),
             " is not an .npy file with a UTF-8 name");
    }
    if (member.is_deflated() && (decompressed += member.bytes) > options.max_decompressed_bytes) {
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

TensorMap read_npz(const platform::InputFile& file, Device device, const LoadOptions& options) {
  const std::vector<zip::Member> members = zip::list_members(file);
  check_members(members, options);
  TensorMap tensors;
  for (const zip::Member& member : members) {
    Tensor& tensor = tensors[member.name.substr(0, member.name.size() - kNpyEnding.size())];
    if (tensor.defined()) reject("it holds ", in_quotes(member.name), " twice");
    tensor = within("its member " + in_quotes(member.name), [&] {
      zip::MemberReader reader(file, member);
      const auto read = [&](void* data, int64_t bytes) { reader.read(data, bytes); };
      const Tensor host = read_one(read, member.bytes, options);
      reader.expect_end();
      return host.to(device);
    });
  }
  return tensors;
}

void write_npz(const std::string& path, const TensorMap& tensors, bool compress) {
  platform::AtomicFile file("save", path);
  zip::Writer archive(file, compress);
  for (const auto& [name, tensor] : tensors) {
    archive.add(name + std::string(kNpyEnding),
                {npy::format_header(tensor.dtype(), tensor.shape()), HostBytes(tensor).view()});
  }
  archive.finish();
  file.commit();
}

}  // namespace tenfuse::io
