#pragma once

#include <optional>
#include <string>
#include <type_traits>
#include <vector>

namespace tenfuse::platform {

/// A library opened at run time. It is never closed.
class SharedLibrary {
 public:
  /// `name` is a path, or a file name for the system's loader to find. On failure, `error` gets the
  /// loader's reason.
  static std::optional<SharedLibrary> open(const std::string& name, std::string* error = nullptr);

  /// Null if the library lacks it.
  void* symbol(const char* name) const;

  /// Sends the library's own calls of the imported function `name` to `function`. False if it has
  /// no such import, or on any system but 64-bit Linux.
  bool replace_import(const char* name, void* function) const;

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}
  void* handle_;
};

/// Looks up the functions of a library. For one that it lacks, throws BackendUnavailable as
/// "`title` lacks NAME`advice`".
struct EntryPoints {
  SharedLibrary library;
  const char* op;
  std::string title;
  const char* advice = "";

  void* address(const char* name) const;
};

/// Declares a member of a table of functions, and looks it up in the table's `entry_points`.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TENFUSE_ENTRY_POINT(symbol, name, ...) \
  std::add_pointer_t<__VA_ARGS__> name =       \
      reinterpret_cast<decltype(name)>(entry_points.address(symbol))

/// "libNAME.so[.VERSION]", or "libNAME[.VERSION].dylib".
std::string library_file_name(const std::string& name, const std::string& version = "");

/// Where to look before the system's places: the folders given to `add_library_directory`, then
/// `tenfuse/` beside this library, which an install fills, then this library's own folder.
std::vector<std::string> library_directories();

}  // namespace tenfuse::platform
