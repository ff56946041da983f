// Registering and checking tests. Usage: fastbev_tests [--device N] [--only TEXT] [--except TEXT]
#pragma once

#include <functional>
#include <sstream>
#include <string>

#include "fastbev.hpp"

namespace test {

// The device under test, or FASTBEV_HOST.
int32_t device();

enum class Runs { kFirst, kAnywhere, kOnHost, kOnDevice };
bool add(const char* name, const std::string& path, Runs runs, void (*body)());

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream joined;
  (joined << ... << parts);
  return joined.str();
}

// Names the case of a sweep in any failure while it lives.
struct Case {
  explicit Case(std::string description);
  Case(const Case&) = delete;
  ~Case();
};

[[noreturn]] void fail(const char* file, int line, const std::string& reason);
void expect_near(const char* file, int line, double actual, double expected, double tolerance);
void expect_refused(const char* file, int line, fastbev_status actual, fastbev_status expected,
                    const std::string& mention);
void expect_throws(const char* file, int line, const std::function<void()>& action,
                   fastbev_status expected);

}  // namespace test

#define DEFINE_TEST(name, runs)                                                        \
  static void name();                                                                  \
  static const bool name##_added = test::add(#name, __FILE__, test::Runs::runs, name); \
  static void name()
#define TEST(name) DEFINE_TEST(name, kAnywhere)
#define FIRST_TEST(name) DEFINE_TEST(name, kFirst)
#define HOST_TEST(name) DEFINE_TEST(name, kOnHost)
#define DEVICE_TEST(name) DEFINE_TEST(name, kOnDevice)

#define FAIL(...) test::fail(__FILE__, __LINE__, test::text(__VA_ARGS__))
#define EXPECT(condition) ((condition) ? void() : FAIL("expected ", #condition))
#define EXPECT_NEAR(actual, expected, tolerance) \
  test::expect_near(__FILE__, __LINE__, actual, expected, tolerance)
#define EXPECT_OK(call) ((call) == FASTBEV_OK ? void() : FAIL(#call, ": ", fastbev_last_error()))
#define EXPECT_REFUSED(call, status) test::expect_refused(__FILE__, __LINE__, call, status, "")
#define EXPECT_INVALID(call) EXPECT_REFUSED(call, FASTBEV_INVALID_ARGUMENT)
#define EXPECT_REFUSED_NAMING(call, status, mention) \
  test::expect_refused(__FILE__, __LINE__, call, status, mention)
#define EXPECT_THROWS(expression, status) \
  test::expect_throws(__FILE__, __LINE__, [&] { (void)(expression); }, status)
