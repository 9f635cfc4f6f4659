#include <gtest/gtest.h>

#include <iostream>

#include "cpu/hardware.hpp"
#include "tenfuse/error.hpp"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  try {
    tenfuse::cpu::hardware();
  } catch (const tenfuse::BackendUnavailable& error) {
    std::cout << "Skipped: " << error.what() << '\n';
    return 77;
  }
  return RUN_ALL_TESTS();
}
