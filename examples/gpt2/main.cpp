// Runs and fine-tunes GPT-2 on token ids. `main.py tokenize` makes them from text.

#include <CLI/CLI.hpp>
#include <fstream>
#include <iostream>
#include <iterator>

#include "gpt2.hpp"
#include "tenfuse/tenfuse.hpp"

namespace gpt2 {
namespace {

struct Arguments {
  std::string folder;
  std::string device = "cpu";
  std::string dtype = "float32";
  std::vector<int64_t> tokens;
  std::string output;
  int64_t count = 50;
  Sampling sampling;
  bool capture = false;
  std::string ids_file;
  int64_t steps = 100;
  int64_t batch = 4;
  int64_t length = 128;
  double lr = 5e-5;
  std::optional<double> dropout;
};

Model load_model(const Arguments& arguments, bool master_weights = false) {
  Config config = Config::read(std::filesystem::path(arguments.folder) / "config.json");
  if (arguments.dropout) {
    config.embd_pdrop = config.attn_pdrop = config.resid_pdrop = *arguments.dropout;
  }
  return {arguments.folder, config, arguments.device, tn::parse_dtype(arguments.dtype),
          master_weights};
}

void write_logits(const Arguments& arguments) {
  const auto guard = tn::no_grad();
  const Model model = load_model(arguments);
  model.config().check_tokens(arguments.tokens);
  const Tensor ids = tn::asarray(arguments.tokens, {.device = model.options().device});
  tn::save(arguments.output, {{"logits", tn::select(model(tn::expand_dims(ids, 0)), 0, 0)}});
}

void print_tokens(const Arguments& arguments) {
  const Model model = load_model(arguments);
  const bool captured = arguments.capture || model.options().device.type() == tn::DeviceType::Cuda;
  generate(model, arguments.tokens, arguments.count, arguments.sampling, captured,
           [&](int64_t token) {
             std::cout << token << ' ' << std::flush;
             return token != model.config().eos_token_id;
           });
  std::cout << '\n';
}

std::vector<int64_t> read_ids(const std::string& path) {
  std::ifstream file(path);
  std::vector<int64_t> ids(std::istream_iterator<int64_t>{file}, {});
  if (!file.eof()) throw tn::FormatError(path + ": it must hold whole numbers and white space");
  return ids;
}

/// With the tokenizer beside it, `main.py` can turn what the saved model generates into text.
void copy_tokenizer(const std::filesystem::path& from, const std::filesystem::path& to) {
  const std::filesystem::path source = from / "tokenizer.json", target = to / "tokenizer.json";
  if (!exists(source) || (exists(target) && equivalent(source, target))) return;
  // Not overwritten, since it may be read-only, or a link into Hugging Face's cache.
  std::filesystem::remove(target);
  copy_file(source, target);
}

void fine_tune(const Arguments& arguments) {
  if (arguments.dtype == "float16") {
    throw tn::InvalidArgument("gradients underflow in float16; fine-tune in bfloat16");
  }
  const std::vector<int64_t> ids = read_ids(arguments.ids_file);
  const int64_t length = arguments.length, windows = (std::ssize(ids) - 1) / length;
  if (windows < 1)
    throw tn::InvalidArgument(arguments.ids_file + " has too few tokens for --length");
  std::filesystem::create_directories(arguments.output);
  tn::check_writable(std::filesystem::path(arguments.output) / "model.safetensors");
  const Model model = load_model(arguments, true);
  model.config().check_tokens(ids);
  model.train();

  tn::manual_seed(arguments.sampling.seed);
  const std::vector<int64_t> order = tn::randperm(windows).to_vector<int64_t>();
  const tn::optim::AdamW optimizer(model.parameters(), {.lr = arguments.lr});
  for (int64_t step = 0; step < arguments.steps; ++step) {
    std::vector<int64_t> rows;
    for (int64_t row = 0; row < arguments.batch; ++row) {
      const auto first = ids.begin() + order[(step * arguments.batch + row) % windows] * length;
      rows.insert(rows.end(), first, first + length + 1);
    }
    const Tensor batch =
        tn::reshape(tn::asarray(rows, {.device = model.options().device}), {-1, length + 1});
    const Tensor loss = model.loss(tn::slice(batch, 1, 0, -1), tn::slice(batch, 1, 1, {}));
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    std::cout << "step " << step + 1 << ": loss " << loss.item() << std::endl;
    if (!std::isfinite(loss.item())) throw tn::InvalidArgument("training diverged; lower --lr");
  }
  model.save(arguments.output);
  copy_tokenizer(arguments.folder, arguments.output);
}

void add_commands(CLI::App& app, Arguments& arguments) {
  const auto add = [&](const char* name, const char* summary, void (*run)(const Arguments&)) {
    CLI::App* command = app.add_subcommand(name, summary);
    command->option_defaults()->always_capture_default();
    command->add_option("folder", arguments.folder, "Holds config.json and model.safetensors")
        ->required();
    command->add_option("--device", arguments.device, "cpu, cuda or webgpu");
    command->add_option("--dtype", arguments.dtype, "float32, bfloat16, float16 or float64");
    command->add_option("--seed", arguments.sampling.seed);
    return command->callback([&arguments, run] { run(arguments); });
  };
  const CLI::Range positive(1, INT32_MAX), not_negative(0.0, 1e9);

  CLI::App* command = add("generate", "Print the ids that follow a prompt", print_tokens);
  command->add_option("--tokens", arguments.tokens, "The prompt")->required();
  command->add_option("--count", arguments.count, "The most new tokens")->check(positive);
  command->add_option("--temperature", arguments.sampling.temperature, "0 is greedy")
      ->check(not_negative);
  command->add_option("--top-k", arguments.sampling.top_k, "0 draws from all")->check(not_negative);
  command->add_flag("--capture", arguments.capture, "Replay a step of fixed shapes, as on CUDA");

  command = add("logits", "Save the logits that follow each token", write_logits);
  command->add_option("--tokens", arguments.tokens)->required();
  command->add_option("--output", arguments.output, "A safetensors file")->required();

  command = add("finetune", "Train with AdamW, and save the model", fine_tune);
  command->add_option("ids", arguments.ids_file, "A text file of token ids")
      ->required()
      ->check(CLI::ExistingFile);
  command->add_option("--output", arguments.output, "A folder")->required();
  command->add_option("--steps", arguments.steps)->check(positive);
  command->add_option("--batch", arguments.batch, "Rows in a step")->check(positive);
  command->add_option("--length", arguments.length, "Tokens in a row")->check(positive);
  command->add_option("--lr", arguments.lr);
  command->add_option("--dropout", arguments.dropout, "In place of the model's own rates");
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) try {
  CLI::App app("GPT-2 on token ids");
  gpt2::Arguments arguments;
  gpt2::add_commands(*app.require_subcommand(1), arguments);
  CLI11_PARSE(app, argc, argv);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "gpt2: " << error.what() << '\n';
  return 1;
}
