# Someone else's project: SOURCE, in LANGUAGE alone, linked to each of LIBRARIES.
cmake_minimum_required(VERSION 3.16)
project(consumer LANGUAGES ${LANGUAGE})
set(CMAKE_CXX_STANDARD 17)

if(CHECKOUT)
  add_subdirectory(${CHECKOUT} fastbev)
else()
  find_package(fastbev ${REQUEST} REQUIRED)
endif()

foreach(library ${LIBRARIES})
  string(MAKE_C_IDENTIFIER with_${library} program)
  add_executable(${program} ${SOURCE})
  target_link_libraries(${program} PRIVATE ${library})
endforeach()
