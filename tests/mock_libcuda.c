/* A driver that supports CUDA VERSION, and whose every other call fails with RESULT. */
#include <string.h>

int cuDriverGetVersion(int* version) {
  *version = VERSION;
  return 0;
}

#if RESULT == 0
#error "A call that succeeded would have to fill in its outputs, which the runtime then reads"
#endif

static int refuse(void) { return RESULT; }

int cuGetProcAddress(const char* name, void** function);

int cuGetProcAddress_v2(const char* name, void** function) {
  return cuGetProcAddress(name, function);
}

int cuGetProcAddress(const char* name, void** function) {
  if (strcmp(name, "cuDriverGetVersion") == 0) {
    *function = (void*)cuDriverGetVersion;
  } else if (strcmp(name, "cuGetProcAddress") == 0) {
    *function = (void*)cuGetProcAddress;
  } else {
    *function = (void*)refuse;
  }
  return 0;
}
