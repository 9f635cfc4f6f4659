#include <strings.h>

#include <nlohmann/json.hpp>

#include "arguments.hpp"
#include "commands.hpp"

namespace tenfuse::cli {
namespace {

/// The value up to `last` that has this name, in any case.
template <class Enum>
Enum parse_choice(const std::string& option, const std::string& text, Enum last) {
  std::string choices;
  for (int i = 0; i <= static_cast<int>(last); ++i) {
    const std::string label(name(static_cast<Enum>(i)));
    if (strcasecmp(label.c_str(), text.c_str()) == 0) return static_cast<Enum>(i);
    choices += (i > 0 ? ", " : "") + label;
  }
  throw InvalidArgument(option + ": \"" + text + "\" is not one of " + choices);
}

}  // namespace

Json explain(const ExplainOptions& options, std::ostream& out) {
  const GemmShape shape = parse_shape(options.shape);
  const DType dtype = parse_dtype(options.dtype);
  const EpilogueKind epilogue =
      parse_choice("--epilogue", options.epilogue, EpilogueKind::BiasResidual);
  const bool needs_floats =
      epilogue.activation() != Activation::None && epilogue.activation() != Activation::Relu;
  GemmPreference preference{.allow_tf32 = options.tf32};
  if (!options.arch.empty()) preference.arch = parse_choice("--arch", options.arch, ArchSku::Sm90a);
  const Device device = open_device(options.device);
  const GemmSku sku =
      GemmPlan({.m = shape.m,
                .n = shape.n,
                .k = shape.k,
                .batch = options.batch,
                .dtype = dtype,
                .out_dtype = needs_floats && !is_floating(dtype) ? std::optional(DType::Float32)
                                                                 : std::nullopt,
                .layout = parse_choice("--layout", options.layout, LayoutSku::Ccr),
                .epilogue = epilogue,
                .device = device},
               preference)
          .sku();

  out << "problem  " << (options.batch ? std::to_string(*options.batch) + " of " : "")
      << shape.text() << ' ' << dtype << ", " << name(sku.layout) << ", " << name(sku.epilogue)
      << '\n'
      << "device   " << device << " (" << backend_for(device).description() << ")\n"
      << "kernel   " << sku.target << ", tile "
      << GemmShape{sku.tile.m, sku.tile.n, sku.tile.k}.text() << "\n\n"
      << sku.reason << (sku.reason.ends_with('\n') ? "" : "\n");
  return {{"device", to_string(device)},
          {"shape", shape.text()},
          {"dtype", name(dtype)},
          {"layout", name(sku.layout)},
          {"epilogue", name(sku.epilogue)},
          {"arch", sku.arch ? Json(name(*sku.arch)) : Json()},
          {"target", sku.target},
          {"tile", {{"m", sku.tile.m}, {"n", sku.tile.n}, {"k", sku.tile.k}}},
          {"reason", sku.reason}};
}

}  // namespace tenfuse::cli
