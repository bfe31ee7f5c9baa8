cmake_minimum_required(VERSION 3.22)
project(instep LANGUAGES CXX)

option(INSTEP_TESTS "Build the C++ tests" OFF)
option(INSTEP_BENCH "Build the C++ benchmarks" OFF)
option(INSTEP_FUZZ "Build the fuzz targets, which need Clang" OFF)
set(INSTEP_UNITY OFF CACHE STRING "Compile the files of a layer together, which is quicker: ON, TESTS or OFF")
set(INSTEP_SKIPPED_TESTS "^$" CACHE STRING "A pattern for the test files to leave out")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict) # it misjudges `"text" + std::string`
endif()
# A guarded call is quicker without jumps through the linker's tables.
add_compile_options(-fno-semantic-interposition -fno-plt)
# A fused multiply-add would make a result depend on the kernel that computed it.
add_compile_options(-ffp-contract=off)
find_package(Threads REQUIRED)

function(compile_together target)
  if(NOT INSTEP_UNITY OR (INSTEP_UNITY STREQUAL "TESTS" AND NOT target MATCHES "_test$"))
    return()
  endif()
  find_program(INSTEP_PYTHON python3 REQUIRED)
  get_target_property(sources ${target} SOURCES)
  execute_process(COMMAND ${INSTEP_PYTHON} ${PROJECT_SOURCE_DIR}/scripts/units.py ${sources}
                  OUTPUT_VARIABLE units COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE ";" "|" units "${units}")
  string(REGEX MATCHALL "[^\n]+" units "${units}")
  foreach(unit IN LISTS units)
    string(REPLACE "|" ";" files "${unit}")
    list(FIND units "${unit}" number)
    set_source_files_properties(${files} PROPERTIES UNITY_GROUP unit${number})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes an included source file for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()

# One library for each folder. Each may use only those before it.
set(layers os journal collective judge step loader cluster supervisor rank source)
set(below Threads::Threads ${CMAKE_DL_LIBS})
foreach(layer IN LISTS layers)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/instep/${layer}/*.cpp)
  add_library(instep_${layer} STATIC EXCLUDE_FROM_ALL ${sources})
  compile_together(instep_${layer})
  target_include_directories(instep_${layer} PUBLIC src)
  target_link_libraries(instep_${layer} PUBLIC ${below})
  list(APPEND layer_objects $<TARGET_OBJECTS:instep_${layer}>)
  set(below instep_${layer})
endforeach()

if(SKBUILD)
  # Shared, so that the bindings and the guard use one copy of the rank's state.
  add_library(instep SHARED ${layer_objects})
  target_include_directories(instep PUBLIC src)
  target_link_libraries(instep PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(instep PRIVATE LINKER:-Bsymbolic-functions)

  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB bindings CONFIGURE_DEPENDS src/instep/bindings/*.cpp src/instep/bindings/*.c)
  enable_language(C)
  pybind11_add_module(_core NO_EXTRAS ${bindings})
  target_link_libraries(_core PRIVATE instep)
  # Keeps pybind11's state apart from torch's, whose every call would otherwise run through our copy of it.
  target_compile_definitions(_core PRIVATE PYBIND11_COMPILER_TYPE="_instep")
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")

  install(TARGETS instep _core LIBRARY DESTINATION instep)
  install(FILES python/instep.pth DESTINATION .)
  # The guard is compiled on the user's machine, against the user's torch.
  install(DIRECTORY src/instep/guard DESTINATION instep/_source/instep)
  install(DIRECTORY src/instep/os src/instep/journal src/instep/collective src/instep/step src/instep/rank
          DESTINATION instep/_source/instep FILES_MATCHING PATTERN "*.hpp" PATTERN "*.h")
  install(FILES src/instep/cluster/link_frames.hpp DESTINATION instep/_source/instep/cluster)
endif()

if(INSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(INSTEP_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
if(INSTEP_BENCH)
  add_subdirectory(bench)
endif()
