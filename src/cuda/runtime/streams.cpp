#include "cuda/runtime/streams.hpp"

#include <memory>

#include "core/fail.hpp"
#include "tenfuse/backend.hpp"

namespace tenfuse::cuda {
namespace {

// Captures a stream of its own, since the default stream cannot be captured.
class Recording {
 public:
  Recording() {
    check(driver().cuStreamCreate(&stream_, kStreamNonBlocking), "making a stream");
    const Status status = driver().cuStreamBeginCapture(stream_, CaptureMode::Relaxed);
    if (status != Status::Success) driver().cuStreamDestroy(stream_);
    check(status, "starting a capture");
    active = this;
  }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  ~Recording() {
    active = nullptr;
    if (!ended_) driver_.cuStreamEndCapture(stream_, &graph_);
    if (graph_ != nullptr) driver_.cuGraphDestroy(graph_);
    driver_.cuStreamDestroy(stream_);
  }

  Stream stream() const { return stream_; }
  Stream outer_stream() const { return outer_stream_; }

  GraphExecutable finish() {
    ended_ = true;
    check(driver_.cuStreamEndCapture(stream_, &graph_), "ending a capture");
    GraphExecutable executable = nullptr;
    check(driver_.cuGraphInstantiateWithFlags(&executable, graph_, 0), "building a graph");
    return executable;
  }

  static inline thread_local const Recording* active = nullptr;

 private:
  const Driver& driver_ = driver();
  Stream outer_stream_ = current_stream();
  Stream stream_ = nullptr;
  GraphHandle graph_ = nullptr;
  bool ended_ = false;
};

}  // namespace

GraphHandle graph_being_captured() {
  const Stream stream = current_stream();
  if (stream == nullptr) return nullptr;
  CaptureStatus status = CaptureStatus::None;
  GraphHandle graph = nullptr;
  check(driver().cuStreamGetCaptureInfo(stream, &status, nullptr, &graph, nullptr, nullptr),
        "asking about the stream");
  return status == CaptureStatus::Active ? graph : nullptr;
}

Stream stream_outside_recording() {
  const Stream stream = current_stream();
  const Recording* recording = Recording::active;
  return recording != nullptr && recording->stream() == stream ? recording->outer_stream() : stream;
}

void check_not_capturing(const char* op) {
  if (graph_being_captured() != nullptr) {
    fail<InvalidArgument>(op, "not possible while a CUDA graph is being captured; ",
                          "do it before or after the captured step");
  }
}

void order_streams(Stream producer, Stream consumer) {
  if (producer == consumer) return;
  Event event = nullptr;
  check(driver().cuEventCreate(&event, kEventDisableTiming), "making an event");
  Status status = driver().cuEventRecord(event, producer);
  if (status == Status::Success) status = driver().cuStreamWaitEvent(consumer, event, 0);
  driver().cuEventDestroy(event);
  check(status, "ordering two streams");
}

std::function<void()> record(const Context& context, const std::function<void()>& work) {
  check_not_capturing("capture");
  Recording recording;
  {
    ExecutionContext recorded = current_context();
    recorded.stream = recording.stream();
    const ScopedContext scoped(std::move(recorded));
    work();
  }
  const std::shared_ptr<GraphExecutableTag> executable(recording.finish(),
                                                       [](GraphExecutable done) {
                                                         if (!is_forked_child())
                                                           driver().cuGraphExecDestroy(done);
                                                       });
  return [&context, executable] {
    const Context::Scope scope(context);
    check_not_capturing("replay");
    check(driver().cuGraphLaunch(executable.get(), current_stream()), "replaying a graph");
  };
}

}  // namespace tenfuse::cuda
