# These builds are for sm_87, where no kernel may spill a register.
cuda cuda-12.6: override CMAKE_ARGS += -DCMAKE_PROJECT_INCLUDE=$(abspath make/spills.cmake)
