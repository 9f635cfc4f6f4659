#pragma once

#include <stdexcept>

#include "tenfuse/export.hpp"

namespace tenfuse {

/// The base of every error. A message names the op, what came and what would do.
class TENFUSE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument that no more specific error describes: an axis, a step, a name, a path.
class TENFUSE_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// Sizes that must agree do not.
class TENFUSE_API ShapeMismatch : public Error {
 public:
  using Error::Error;
};

/// Shapes that do not broadcast to one another.
class TENFUSE_API BroadcastIncompatible : public Error {
 public:
  using Error::Error;
};

/// A dtype that the op does not take, or two that must be the same and are not.
class TENFUSE_API DTypeMismatch : public Error {
 public:
  using Error::Error;
};

/// Operands on different devices.
class TENFUSE_API DeviceMismatch : public Error {
 public:
  using Error::Error;
};

/// An index outside its axis. A GPU reports it at the next read of a result, at the latest.
class TENFUSE_API IndexOutOfRange : public Error {
 public:
  using Error::Error;
};

/// A valid request that this backend cannot serve.
class TENFUSE_API NotImplemented : public Error {
 public:
  using Error::Error;
};

/// A device that is absent, lost or lacks a library. The message says what to install.
class TENFUSE_API BackendUnavailable : public Error {
 public:
  using Error::Error;
};

/// An allocation failed, also after cached memory was given back. The device stays usable.
class TENFUSE_API OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A file is damaged, or not of the format that it claims.
class TENFUSE_API FormatError : public Error {
 public:
  using Error::Error;
};

}  // namespace tenfuse
