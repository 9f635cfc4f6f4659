#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "interrupt.hpp"
#include "ranks.hpp"
#include "text.hpp"

namespace tenfuse::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;
/// Plus the signal's number, as in a shell.
constexpr int kSignalled = 128;

using Command = std::function<Json(std::ostream&)>;

/// CLI11 would drop a comma as a separator of thousands, and so read 2,5e-4 as 25e-4.
CLI::Validator positive_number() {
  const auto check = [](const std::string& text) -> std::string {
    char* end = nullptr;
    const double value = std::strtod(text.c_str(), &end);
    if (*end == '\0' && value > 0 && std::isfinite(value)) return "";
    return '"' + text + "\" is not a number above 0, written like 0.002 or 2.5e-4";
  };
  return {check, ""};
}

/// A shell leaves the ~ of --out=~/model as it is.
std::string expand_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  return home != nullptr && path.starts_with("~/") ? home + path.substr(1) : path;
}

/// CLI11 would read 010 as octal, refuse 08, and take an empty text for 0.
CLI::Validator whole_number(uint64_t least) {
  const auto convert = [least](std::string& text) -> std::string {
    text.erase(0, text.find_first_not_of(' '));
    uint64_t value = 0;
    const char* last = text.data() + text.size();
    const auto [end, error] = std::from_chars(text.data(), last, value);
    if (error == std::errc::result_out_of_range) return text + " is too large";
    if (error != std::errc() || end != last || value < least) {
      return '"' + text + "\" is not a whole number of " + std::to_string(least) + " or more";
    }
    text = std::to_string(value);
    return "";
  };
  return {convert, ""};
}

void add_device(CLI::App& app, std::string& device) {
  app.add_option("--device", device,
                 "cpu, cuda[:N], webgpu[:N], metal[:N], or auto for the best real GPU");
}

void add_data(CLI::App& app, std::string& data) {
  app.add_option("--data", data, "A folder of IDX files under MNIST's names, gzipped or plain")
      ->required()
      ->transform(expand_home)
      ->type_name("DIR");
}

void add_layer(CLI::App& app, std::string& dtype, std::string& activation) {
  app.add_option("--dtype", dtype, "float32, float64, float16 or bfloat16");
  app.add_option("--activation", activation, "none, relu, gelu, gelu_tanh, silu, sigmoid or tanh");
}

void add_options(CLI::App& app, TrainOptions& options) {
  add_data(app, options.data);
  add_device(app, options.device);
  add_layer(app, options.dtype, options.activation);
  app.add_option("--hidden", options.hidden, "The hidden layers' widths")
      ->delimiter(',')
      ->transform(whole_number(1))
      ->default_str(join(options.hidden, ','));
  app.add_option("--epochs", options.epochs, "Passes over the data")->transform(whole_number(1));
  app.add_option("--batch-size", options.batch_size, "Images per step")->transform(whole_number(1));
  app.add_option("--lr", options.lr, "AdamW's highest learning rate")->check(positive_number());
  app.add_option("--seed", options.seed, "One seed gives one model file, whatever the thread count")
      ->transform(whole_number(0));
  app.add_option("--out", options.out, "The safetensors file to write")
      ->transform(expand_home)
      ->type_name("FILE");
  app.add_flag("--resume", options.resume,
               "Go on from the checkpoint that a run with the same options has left");
}

void add_options(CLI::App& app, EvalOptions& options) {
  add_data(app, options.data);
  app.add_option("--model", options.model, "A file from `tenfuse train`")
      ->required()
      ->type_name("FILE");
  add_device(app, options.device);
}

void add_options(CLI::App& app, BenchOptions& options) {
  add_device(app, options.device);
  add_layer(app, options.dtype, options.activation);
  app.add_option("--shapes", options.shapes, "GEMMs to time; by default a few that suit the device")
      ->delimiter(',')
      ->type_name("MxNxK")
      ->default_str("");
}

void add_options(CLI::App& app, ExplainOptions& options) {
  app.add_option("shape,--shape", options.shape, "The GEMM")->required()->type_name("MxNxK");
  app.add_option("--batch", options.batch, "How many such GEMMs")->transform(whole_number(1));
  add_device(app, options.device);
  app.add_option("--dtype", options.dtype, "The operands' dtype");
  app.add_option("--layout", options.layout, "Rrr, Rcr (as in linear), Crr or Ccr");
  app.add_option("--epilogue", options.epilogue,
                 "Identity, Bias, BiasRelu, BiasGelu, ..., BiasResidual");
  app.add_option("--arch", options.arch, "Pins the CUDA kernel family: Sm80, Sm89 or Sm90a");
  app.add_flag("--tf32", options.tf32, "Allows TF32 for float32");
}

/// The command line. Parsing it sets `command`.
struct Parser {
  CLI::App app{"Tensors with fused GEMMs, forward and backward.", "tenfuse"};
  Command command;

  Parser() {
    app.option_defaults()->always_capture_default();
    app.set_version_flag("--version", std::string(version()));
    app.require_subcommand(0, 1);
    add("doctor", "Show and test each device, or say what it lacks", doctor);
    add("train", "Train a classifier on MNIST-style images", train);
    add("eval", "Measure a trained classifier's test accuracy", eval);
    add("bench", "Time a fused layer against the unfused one and the device's limit", bench);
    add("explain", "Show which kernel a GEMM gets, and why", explain);
  }

  CLI::App& add(const char* name, const char* summary, const Command& run) {
    CLI::App& subcommand = *app.add_subcommand(name, summary);
    subcommand.add_flag("--json", "Print one JSON object; other text goes to standard error");
    subcommand.callback([this, run] { command = run; });
    return subcommand;
  }

  template <class Options>
  void add(const char* name, const char* summary, Json (*run)(const Options&, std::ostream&)) {
    const auto options = std::make_shared<Options>();
    add_options(
        add(name, summary, [options, run](std::ostream& out) { return run(*options, out); }),
        *options);
  }
};

void print(const Json& result) {
  // A path need not be UTF-8.
  std::cout << result.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

int report_error(std::string message, bool as_json, int status) {
  std::ranges::replace(message, '\n', ' ');
  // Some of CLI11's messages begin with the program's name.
  std::cerr << (message.starts_with("tenfuse: ") ? "" : "tenfuse: ") << message << '\n';
  if (as_json && speaks_for_the_job()) print({{"error", message}});
  return status;
}

int run(std::span<char*> arguments) {
  const bool as_json = std::ranges::count(arguments, std::string_view("--json")) > 0;
  Parser parser;
  try {
    parser.app.parse(static_cast<int>(arguments.size()), arguments.data());
    if (parser.command == nullptr) {
      std::cerr << parser.app.help();
      return kBadUsage;
    }
    const Json result = parser.command(as_json ? std::cerr : std::cout);
    if (result.is_null()) return 0;
    if (as_json) print(result);
    return result.value("ok", true) && std::cout.flush() ? 0 : kFailure;
  } catch (const CLI::Success& request) {
    return parser.app.exit(request);
  } catch (const CLI::ParseError& error) {
    return report_error(std::string(error.what()) + " (see --help)", as_json, kBadUsage);
  } catch (const Interrupted& stop) {
    return report_error(stop.what(), as_json, kSignalled + stop.signal);
  } catch (const std::exception& error) {
    return report_error(error.what(), as_json, kFailure);
  }
}

}  // namespace
}  // namespace tenfuse::cli

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): `run` reports every error.
  // A file size limit then fails the write, which is reported, instead of killing the process.
  std::signal(SIGXFSZ, SIG_IGN);
  return tenfuse::cli::run({argv, static_cast<size_t>(argc)});
}
