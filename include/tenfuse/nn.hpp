#pragma once

#include "tenfuse/nn/activations.hpp"
#include "tenfuse/nn/batch_norm.hpp"
#include "tenfuse/nn/clip_grad.hpp"
#include "tenfuse/nn/containers.hpp"
#include "tenfuse/nn/convolution.hpp"
#include "tenfuse/nn/linear.hpp"
#include "tenfuse/nn/lora.hpp"
#include "tenfuse/nn/losses.hpp"
#include "tenfuse/nn/module.hpp"
#include "tenfuse/nn/parameter.hpp"
#include "tenfuse/nn/pooling.hpp"
#include "tenfuse/nn/transformer.hpp"
