#include "platform/shared_library.hpp"

#if defined(__linux__) && defined(__LP64__)
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <span>
#include <string_view>

namespace tenfuse::platform {
namespace {

uintptr_t page_of(uintptr_t address) { return address / getpagesize() * getpagesize(); }

/// Whether the loader made this page of `library` read-only after it had filled it in.
bool is_sealed(const link_map& library, uintptr_t page) {
  struct Question {
    uintptr_t base, page;
  } question{library.l_addr, page};
  const auto holds = [](dl_phdr_info* each, size_t, void* asked) {
    const auto [base, page] = *static_cast<const Question*>(asked);
    for (const Elf64_Phdr& segment : std::span(each->dlpi_phdr, each->dlpi_phnum)) {
      if (each->dlpi_addr != base || segment.p_type != PT_GNU_RELRO) continue;
      const uintptr_t start = base + segment.p_vaddr;
      if (page >= page_of(start) && page < page_of(start + segment.p_memsz)) return 1;
    }
    return 0;
  };
  return dl_iterate_phdr(holds, &question) != 0;
}

bool overwrite(const link_map& library, uintptr_t slot, void* value) {
  void* page = reinterpret_cast<void*>(page_of(slot));
  const bool sealed = is_sealed(library, page_of(slot));
  if (sealed && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE) != 0) return false;
  *reinterpret_cast<void**>(slot) = value;
  if (sealed) mprotect(page, getpagesize(), PROT_READ);
  return true;
}

}  // namespace

bool SharedLibrary::replace_import(const char* name, void* function) const {
  const link_map* library = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, &library) != 0) return false;
  std::array<uintptr_t, DT_NUM> entries{};
  for (const Elf64_Dyn* entry = library->l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag < DT_NUM) entries[entry->d_tag] = entry->d_un.d_val;
  }
  // Some loaders leave these as offsets.
  const auto address = [&](int tag) {
    return entries[tag] + (entries[tag] < library->l_addr ? library->l_addr : 0);
  };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));

  bool replaced = false;
  for (const auto& [table, bytes] : {std::pair(DT_RELA, DT_RELASZ), {DT_JMPREL, DT_PLTRELSZ}}) {
    const std::span relocations(reinterpret_cast<const Elf64_Rela*>(address(table)),
                                entries[bytes] / sizeof(Elf64_Rela));
    for (const Elf64_Rela& each : relocations) {
      if (std::string_view(names + symbols[ELF64_R_SYM(each.r_info)].st_name) != name) continue;
      replaced = overwrite(*library, library->l_addr + each.r_offset, function) || replaced;
    }
  }
  return replaced;
}

}  // namespace tenfuse::platform

#else

bool tenfuse::platform::SharedLibrary::replace_import(const char*, void*) const { return false; }

#endif
