#pragma once

#include "tenfuse/nn/activations.hpp"
#include "tenfuse/nn/containers.hpp"
#include "tenfuse/nn/linear.hpp"
#include "tenfuse/nn/module.hpp"
