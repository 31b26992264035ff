#pragma once

#include <string>
#include <utility>

namespace quantern {

enum class StatusCode {
  kOk,
  kInvalidArgument,  ///< Nothing was written.
  kUnsupported,      ///< This build has no code for the device. Nothing was written.
  kCudaError,
};

/// The outcome of a call. A failure's message names the argument, its value and the broken rule.
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string message) : code_(code), message_(std::move(message)) {}

  [[nodiscard]] bool ok() const { return code_ == StatusCode::kOk; }
  [[nodiscard]] StatusCode code() const { return code_; }
  [[nodiscard]] const std::string& message() const { return message_; }

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_;
};

}  // namespace quantern
