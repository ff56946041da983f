# Compiler and linker options for everything that this project builds.

# Also for a .cu file's host code. Without the inner quotes, nvcc splits a path at a space.
function(add_host_options)
  foreach(option ${ARGN})
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${option}>"
                        "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=\"${option}\">")
  endforeach()
endfunction()

add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra>")
if(FASTBEV_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()

if(FASTBEV_SANITIZE)
  set(sanitize -fsanitize=${FASTBEV_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitize}>")
  add_link_options(${sanitize})
elseif(FASTBEV_HARDEN AND CMAKE_BUILD_TYPE MATCHES "Release|RelWithDebInfo|MinSizeRel")
  # _FORTIFY_SOURCE needs optimisation, and hides calls from the sanitizers.
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-U_FORTIFY_SOURCE;-D_FORTIFY_SOURCE=2>")
  add_host_options(-fstack-protector-strong -fstack-clash-protection)
  add_link_options(LINKER:-z,relro,-z,now,-z,noexecstack)
endif()

if(FASTBEV_SYMBOLS)
  # The last map that matches is used, and the build folder may lie within the checkout.
  add_host_options(-g -ffile-prefix-map=${PROJECT_SOURCE_DIR}=fastbev
                   -ffile-prefix-map=${PROJECT_BINARY_DIR}=.)
endif()
