#pragma once

// Keeps a standard error that nobody reads from blocking a server.
namespace ferrule::os {

// From now on a thread writes the log. While the reader lags, up to 1 MiB is kept, and further lines are counted and
// dropped. Call it once at most.
void start_log_relay();
// Where other processes should print: a pipe into the relay, or without one the standard error.
int log_descriptor();
// Waits a moment for what the relay still holds.
void flush_log_relay();

}  // namespace ferrule::os
