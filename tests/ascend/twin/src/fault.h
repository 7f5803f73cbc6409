// What happens when a kernel breaks one of the hardware's rules.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace twin {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Stops the core that is running, or if there is none, throws.
[[noreturn]] void Raise(const std::string& fault);

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(Parts... message) {
  Raise(Text(message...));
}

template <class... Parts>
[[gnu::always_inline]] inline void Require(bool condition, Parts... message) {
  if (!condition) Fail(message...);
}

}  // namespace twin
