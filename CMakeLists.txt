cmake_minimum_required(VERSION 3.22)
project(kaon VERSION 0.1.0 LANGUAGES C)

set(KAON_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO to build it when nvcc is found")
set(KAON_SANITIZE "" CACHE STRING "Value for -fsanitize, such as address,undefined")
option(KAON_TESTS "Build the tests" OFF)
option(KAON_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# Assertions guard invariants, so they stay on in releases.
set(CMAKE_C_FLAGS_RELEASE "-O2 -g1")
set(CMAKE_C_STANDARD 17)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})

# Contraction is off so that a sum rounds the same way wherever the compiler inlines it.
string(APPEND CMAKE_C_FLAGS " -march=x86-64-v3 -ffp-contract=off -fopenmp-simd -Wall -Wextra -Wshadow -Wvla -Wstrict-prototypes")
if(KAON_WERROR)
  string(APPEND CMAKE_C_FLAGS " -Werror")
endif()
if(KAON_SANITIZE)
  string(APPEND CMAKE_C_FLAGS " -g -fsanitize=${KAON_SANITIZE} -fno-sanitize-recover=all")
endif()
add_compile_definitions(_GNU_SOURCE KAON_VERSION="${PROJECT_VERSION}")
include_directories(include src)

include(cmake/cuda.cmake)
find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS C)
# Small libraries are linked statically, so that the binary needs only glibc.
set(static_libraries jansson yaml pcre2-8 utf8proc sodium md event event_pthreads)
foreach(name ${static_libraries})
  find_library(LIB_${name} NAMES lib${name}.a ${name} REQUIRED)
endforeach()

# One library for each folder of src/, linked only to those above it.
function(kaon_module name)
  cmake_parse_arguments(ARG "" "" "FOLDERS;LINKS" ${ARGN})
  list(TRANSFORM ARG_FOLDERS APPEND /*.c OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  if(sources)
    add_library(kaon_${name} STATIC ${sources})
    target_link_libraries(kaon_${name} PUBLIC ${ARG_LINKS})
  else()
    add_library(kaon_${name} INTERFACE)
    target_link_libraries(kaon_${name} INTERFACE ${ARG_LINKS})
  endif()
endfunction()

kaon_module(base FOLDERS src/base LINKS ${LIB_jansson} ${LIB_yaml} Threads::Threads m ${CMAKE_DL_LIBS})
kaon_module(text FOLDERS src/text src/text/jinja src/text/reply src/text/grammar
            LINKS kaon_base ${LIB_pcre2-8} ${LIB_utf8proc} ${LIB_sodium})
kaon_module(weights FOLDERS src/weights src/weights/hub LINKS kaon_base ${LIB_sodium} ${LIB_md})
kaon_module(ops FOLDERS src/ops src/ops/cpu LINKS kaon_weights OpenMP::OpenMP_C)
kaon_module(ranks FOLDERS src/ranks LINKS kaon_base ${LIB_sodium})
kaon_module(models FOLDERS src/models src/models/layers LINKS kaon_ops ${LIB_pcre2-8})
kaon_module(cache FOLDERS src/cache LINKS kaon_base ${LIB_sodium})
kaon_module(sched FOLDERS src/sched LINKS kaon_cache)
kaon_module(engine FOLDERS src/engine LINKS kaon_sched kaon_models kaon_ranks kaon_text)
kaon_module(server FOLDERS src/server src/server/anthropic src/server/responses
            LINKS kaon_engine ${LIB_event_pthreads} ${LIB_event})
kaon_module(bench FOLDERS src/bench src/bench/recipe src/bench/check src/bench/sweep src/bench/agentx
                          src/bench/eval src/bench/report
            LINKS kaon_text kaon_weights ${LIB_event} ${LIB_sodium})

# Fully instrumented, the CPU's arithmetic is too slow for the tests to end.
file(GLOB arithmetic src/ops/cpu/*.c)
list(FILTER arithmetic EXCLUDE REGEX "/(backend|team)\\.c$")
if(KAON_SANITIZE STREQUAL thread)
  # A race among an op's tasks shows in the invariance tests instead.
  set_source_files_properties(${arithmetic} PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=thread")
elseif(KAON_SANITIZE MATCHES "^address")
  # These checks would keep the sums out of registers. Bounds and overflows are still checked.
  set(lighter -O2 -fno-sanitize-address-use-after-scope -fno-sanitize=alignment,null,object-size,pointer-overflow)
  set_source_files_properties(${arithmetic} PROPERTIES COMPILE_OPTIONS "${lighter}")
endif()

if(KAON_HAS_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS src/ops/cuda/*.cu src/ops/cuda/*.c)
  target_sources(kaon_ops PRIVATE ${cuda_sources})
  target_include_directories(kaon_ops SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(kaon_ops PRIVATE KAON_CUDA)
endif()

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
if(cli_sources)
  add_executable(kaon ${cli_sources})
  target_link_libraries(kaon PRIVATE kaon_server kaon_bench)
endif()

include(cmake/library.cmake)
include(cmake/install.cmake)
include(cmake/package.cmake)

if(KAON_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
