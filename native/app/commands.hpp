#pragma once

#include "arguments.hpp"

namespace fastbev::app {

struct Command {
  const char* name;
  const char* help;
  Options options;
  int (*run)(const Arguments&);  // gives the exit status
};

Command run_command();
Command verify_command();
Command time_command();
Command report_command();

}  // namespace fastbev::app
