# Run by tenfuse_embed_kernels: writes FILES into the C++ source OUTPUT.
set(entries "")
foreach(path IN LISTS FILES)
  file(RELATIVE_PATH name ${FOLDER} ${path})
  file(READ ${path} text)
  string(APPEND entries "    {\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include <span>

#include \"backend/embedded_file.hpp\"

namespace tenfuse::${BACKEND} {
static constexpr EmbeddedFile kFiles[] = {
${entries}};
std::span<const EmbeddedFile> embedded_files() { return kFiles; }
}
")
