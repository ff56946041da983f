# What is installed. Outside a wheel there are three components: shared, static and headers.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

if(SKBUILD)
  install(TARGETS fastbev DESTINATION lib)
  install(DIRECTORY ${include_dir}/ DESTINATION include)
  return()
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fastbev)
set(cudart_dir ${CMAKE_INSTALL_LIBDIR}/fastbev)

# Each library brings its own target, so that either can be installed without the other.
function(install_library library component)
  install(TARGETS ${library} EXPORT fastbev-${component} COMPONENT ${component}
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT fastbev-${component} FILE ${component}.cmake NAMESPACE fastbev::
          DESTINATION ${package_dir} COMPONENT ${component})
endfunction()
set_target_properties(fastbev_static PROPERTIES EXPORT_NAME static)
install_library(fastbev shared)
install_library(fastbev_static static)

set(private_libraries "-lstdc++ -lm -pthread -ldl")
if(with_cuda)
  # The kernels need the runtime of the toolkit that compiled them, and callers need no toolkit.
  get_filename_component(cudart_file ${FASTBEV_CUDART} REALPATH)
  install(FILES ${cudart_file} RENAME libcudart_static.a DESTINATION ${cudart_dir} COMPONENT static)
  set(private_libraries "-L\${libdir}/fastbev -lcudart_static -lrt ${private_libraries}")
endif()

# Paths are relative to the files that hold them, so that the installed tree can move.
configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/fastbev-config.cmake.in fastbev-config.cmake
                              INSTALL_DESTINATION ${package_dir} PATH_VARS cudart_dir
                              NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(fastbev-config-version.cmake COMPATIBILITY SameMinorVersion)
file(RELATIVE_PATH headers_from_libraries ${CMAKE_INSTALL_FULL_LIBDIR}
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/fastbev.pc.in fastbev.pc @ONLY)

install(DIRECTORY ${include_dir}/ TYPE INCLUDE COMPONENT headers)
install(FILES ${PROJECT_BINARY_DIR}/fastbev-config.cmake
              ${PROJECT_BINARY_DIR}/fastbev-config-version.cmake
        DESTINATION ${package_dir} COMPONENT headers)
install(FILES ${PROJECT_BINARY_DIR}/fastbev.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        COMPONENT headers)

set(release fastbev-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
if(with_cuda)
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" toolkit ${CMAKE_CUDA_COMPILER_VERSION})
  string(REPLACE "," "_" gpus "${cuda_architectures}")
  string(APPEND release -cuda${toolkit}-sm${gpus})
else()
  string(APPEND release -cpu)
endif()
add_custom_target(fastbev_release VERBATIM
                  COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/release.sh ${CMAKE_COMMAND} ${CMAKE_OBJCOPY}
                          ${release} ${CMAKE_INSTALL_LIBDIR}
                  WORKING_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(fastbev_release fastbev fastbev_static)
