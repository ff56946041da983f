# These builds are for sm_87, where no kernel may spill a register.
cuda cuda-12.6: CUDA_CHECK_FLAGS += -Xptxas=--warn-on-spills,--warning-as-error
