#include <algorithm>
#include <cstdio>

#include "commands.hpp"
#include "errors.hpp"
#include "fastbev.h"
#include "networks.hpp"
#include "waiting.hpp"

namespace fastbev::app {
namespace {

bool asks_for_help(const std::string& word) { return word == "--help" || word == "-h"; }

void print_help(const std::vector<Command>& commands) {
  std::puts("usage: fastbev_app COMMAND BUNDLE [OPTIONS]\n");
  for (const Command& command : commands) std::printf("  %-8s%s\n", command.name, command.help);
  std::puts("\nCOMMAND --help lists the options, and --version gives the versions and providers.");
}

void print_help(const Command& command) {
  std::printf("usage: fastbev_app %s BUNDLE [OPTIONS]\n\n%s\n\n", command.name, command.help);
  for (const Option& option : command.options) {
    const std::string usage = std::string(option.name) + " " + (option.value ? option.value : "");
    std::printf("  %-24s%s\n", usage.c_str(), option.help);
  }
}

int dispatch(const Texts& words) {
  const std::vector<Command> commands = {run_command(), verify_command(), time_command(),
                                         report_command()};
  if (words.empty() || words[0].empty()) throw UsageError("name a command; --help lists them");
  if (asks_for_help(words[0])) {
    print_help(commands);
    return 0;
  }
  if (words[0] == "--version") {
    const std::string version = onnxruntime_version();
    const std::string engine = version.empty() ? "without ONNX Runtime"
                                               : "ONNX Runtime " + version + " with " +
                                                     joined(available_providers(), ", ");
    std::printf("fastbev %s, %s\n", fastbev_version(), engine.c_str());
    return 0;
  }
  Texts names;
  for (const Command& command : commands) names.push_back(command.name);
  const Command& command = commands[choice("the command", words[0], names)];
  if (std::any_of(words.begin(), words.end(), asks_for_help)) {
    print_help(command);
    return 0;
  }
  catch_signals();
  return command.run(Arguments({words.begin() + 1, words.end()}, command.options));
}

}  // namespace
}  // namespace fastbev::app

int main(int count, char** words) {
  try {
    return fastbev::app::dispatch({words + 1, words + count});
  } catch (const std::exception& error) {
    std::string message = error.what();
    std::replace(message.begin(), message.end(), '\n', ' ');
    (void)std::fprintf(stderr, "fastbev_app: %s\n", message.c_str());
    return dynamic_cast<const fastbev::app::UsageError*>(&error) != nullptr ? 2 : 1;
  }
}
