#include "tenfuse/gemm_sku.hpp"

#include <array>

namespace tenfuse {
namespace {

struct EpilogueRow {
  std::string_view name;
  Activation activation = Activation::None;
};

constexpr std::array<EpilogueRow, EpilogueKind::Custom + 1> kEpilogueRows = {{
    {"Identity"},
    {"Bias"},
    {"BiasRelu", Activation::Relu},
    {"BiasGelu", Activation::Gelu},
    {"BiasGeluTanh", Activation::GeluTanh},
    {"BiasSilu", Activation::Silu},
    {"BiasSigmoid", Activation::Sigmoid},
    {"BiasTanh", Activation::Tanh},
    {"BiasResidual"},
    {"Custom"},
}};

}  // namespace

Activation EpilogueKind::activation() const { return kEpilogueRows.at(value_).activation; }

std::string_view name(EpilogueKind::Value kind) { return kEpilogueRows.at(kind).name; }

std::string_view name(LayoutSku layout) {
  return std::array{"Rrr", "Rcr", "Crr", "Ccr"}.at(static_cast<size_t>(layout));
}

std::string_view name(ArchSku arch) {
  return std::array{"Sm80", "Sm89", "Sm90a"}.at(static_cast<size_t>(arch));
}

}  // namespace tenfuse
