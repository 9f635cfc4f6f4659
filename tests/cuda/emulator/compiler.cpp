// The stand-in for NVRTC. Its "cubin" is the source as one piece of plain C++, which g++ compiles
// when a function is asked for.

#include "compiler.hpp"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <regex>
#include <set>
#include <sstream>
#include <vector>

#include "cuda/runtime/hash.hpp"

namespace emulator {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHeading = "// For the emulator.\n";

// `asm("cvt.f32.f16 %0, %1;" : "=f"(a) : "h"(b));` becomes `instruction::cvt_f32_f16((a), (b));`.
std::string without_asm(const std::string& line) {
  static const std::regex statement(R"re(( *)asm\("([\w.]+) [^"]*" : (.*)\);)re");
  static const std::regex constraint(R"("[=+]?\w")");
  static const std::regex colon(" : ");
  std::smatch parts;
  if (!std::regex_match(line, parts, statement)) return line;
  std::string name = parts[2];
  std::ranges::replace(name, '.', '_');
  const std::string operands = std::regex_replace(parts.str(3), constraint, "");
  return parts.str(1) + "instruction::" + name + "(" + std::regex_replace(operands, colon, ", ") +
         ");";
}

std::string translated(const std::string& line) {
  static const std::regex dynamic_shared(R"(extern __shared__ .* (\w+)\[\];)");
  static const std::regex grid_constant(R"(__grid_constant__ ([\w:]+))");
  static const std::regex stage(R"(Stage<\w+>)");
  const auto has = [&](const char* text) { return line.find(text) != std::string::npos; };
  if (has("extern __shared__")) {
    return std::regex_replace(line, dynamic_shared, "char* $1 = emulator::machine->shared_memory;");
  }
  if (has("__grid_constant__")) return std::regex_replace(line, grid_constant, "$1&");
  // g++ lets only a template call a member whose `auto` result is deduced further down the class.
  if (has("void load(") && has("Stage<")) return std::regex_replace(line, stage, "auto");
  return has("asm(") ? without_asm(line) : line;
}

struct Program {
  std::map<std::string, std::string> headers;
  std::set<std::string> included;
  std::string image{kHeading};

  // The emulator's own files come before the kernels'.
  void include(const std::string& name) {
    if (!included.insert(name).second) return;
    std::ostringstream own;
    if (const std::ifstream file(fs::path(TENFUSE_EMULATOR_HEADERS) / name); file)
      own << file.rdbuf();
    append(own.view().empty() ? headers[name] : own.str());
  }

  void append(const std::string& text) {
    constexpr std::string_view kInclude = "#include \"";
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with(kInclude)) {
        include(line.substr(kInclude.size(), line.rfind('"') - kInclude.size()));
      } else if (!line.starts_with("#pragma")) {
        image += translated(line) + "\n";
      }
    }
  }
};

bool succeeds(std::vector<const char*> command) {
  command.push_back(nullptr);
  pid_t child = 0;
  int status = -1;
  return posix_spawn(&child, command[0], nullptr, nullptr, const_cast<char**>(command.data()),
                     environ) == 0 &&
         waitpid(child, &status, 0) == child && status == 0;
}

// A misaligned access, which a GPU refuses, stops the process with a message.
bool compile(const std::string& source, const std::string& library) {
  const std::string draft = library + "." + std::to_string(gettid());
  const std::string path = draft + ".cpp";
  std::ofstream(path) << source;
  if (!succeeds({TENFUSE_EMULATOR_COMPILER,
                 "-std=c++20",
                 "-Og",
                 "-w",
                 "-pipe",
                 "-mf16c",
                 "-mfma",
                 "-fno-exceptions",
                 "-fno-math-errno",
                 "-fvisibility=hidden",
                 "-fno-gnu-unique",
                 "-fsanitize=alignment",
                 "-fno-sanitize-recover",
                 "-fPIC",
                 "-shared",
                 "-nostdlib",
                 "-s",
                 path.c_str(),
                 "-o",
                 draft.c_str(),
                 "-lubsan",
                 "-lm",
                 "-lgcc"})) {
    return false;
  }
  fs::rename(draft, library);
  return fs::remove(path);
}

}  // namespace

const Kernel* load_kernel(const std::string& image, const std::string& entry) {
  if (!image.starts_with(kHeading)) {
    std::cerr << "emulator: a real NVRTC 12 was found before its stand-in\n";
    return nullptr;
  }
  const std::string source =
      image + "[[gnu::visibility(\"default\")]] emulator::Kernel exported = " + "emulator::Entry<" +
      entry + ">::kKernel;\n";
  fs::create_directories(TENFUSE_EMULATOR_KERNELS);
  const std::string library = TENFUSE_EMULATOR_KERNELS "/" + entry + "-" +
                              std::to_string(tenfuse::cuda::hash_bytes(source)) + ".so";
  if (!fs::exists(library) && !compile(source, library)) return nullptr;
  if (void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    return static_cast<const Kernel*>(dlsym(handle, "exported"));
  }
  std::cerr << "emulator: " << dlerror() << "\n";
  return nullptr;
}

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

// No real NVRTC has this version, so none shares an entry of the kernel cache with this one.
int nvrtcVersion(int* major, int* minor) {
  *major = 12;
  *minor = 99;
  return 0;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = 1;
  return 0;
}

int nvrtcGetSupportedArchs(int* compute_capabilities) {
  compute_capabilities[0] = 80;
  return 0;
}

const char* nvrtcGetErrorString(int) { return "an error in the emulator"; }

int nvrtcCreateProgram(Program** program, const char* source, const char*, int header_count,
                       const char* const* headers, const char* const* names) {
  *program = new Program;
  for (int i = 0; i < header_count; ++i) (*program)->headers[names[i]] = headers[i];
  (*program)->include("builtins.hpp");
  (*program)->append(source);
  return 0;
}

int nvrtcDestroyProgram(Program** program) {
  delete *program;
  return 0;
}

int nvrtcCompileProgram(Program*, int, const char* const*) { return 0; }
int nvrtcGetProgramLog(Program*, char*) { return 0; }

int nvrtcGetProgramLogSize(Program*, size_t* bytes) {
  *bytes = 0;
  return 0;
}

int nvrtcGetCUBINSize(Program* program, size_t* bytes) {
  *bytes = program->image.size();
  return 0;
}

int nvrtcGetCUBIN(Program* program, char* image) {
  std::ranges::copy(program->image, image);
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace emulator
