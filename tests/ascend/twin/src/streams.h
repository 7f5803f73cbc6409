// The device's streams. Each has a thread, and only events and the host's waits order two of them.
//
// Work runs late: when something waits for it, or else a while after it was queued.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

namespace twin {

using Task = std::function<void()>;

// For each stream's handle, a number of its tasks. Any pointer is a handle, and so is null.
using StreamClock = std::map<void*, uint64_t>;
bool Includes(const StreamClock& clock, const StreamClock& other);

// Queues a task, or during a capture of the stream, adds it to the graph.
void Submit(void* stream, Task task);
// For a task that is running: itself, and all that is sure to have ended before it.
const StreamClock& TaskClock();

// What an event recorded on the stream now would wait for.
StreamClock Record(void* stream);
// The same for all streams.
StreamClock RecordAll();
// Makes the stream's later tasks wait.
void StreamWait(void* stream, const StreamClock& clock);
// Makes the host wait. Throws the first fault since the last time.
void HostWait(const StreamClock& clock);
bool HasEnded(const StreamClock& clock);

bool IsCapturing(void* stream);
bool IsAnyCapturing();
void BeginCapture(void* stream);
std::vector<Task> EndCapture(void* stream);

}  // namespace twin
