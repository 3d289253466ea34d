cmake_minimum_required(VERSION 3.20)
project(rlens_llc C CXX)

include(config.cmake)

# The allocator's advisor interface is internal to LLVM and changes between major versions.
set(RLENS_LLVM_MAJOR 23)
set(remedy "Remove LLVM_DIR from cmake/config.cmake and CMAKE_ARGS to build against the \
mlc-llvm-static package, or point it at LLVM ${RLENS_LLVM_MAJOR}.")

if(NOT LLVM_DIR)
  # setup.py passes the location of the mlc-llvm-static build requirement.
  set(LLVM_DIR "${RLENS_PACKAGED_LLVM}/lib/cmake/llvm")
  list(APPEND CMAKE_PREFIX_PATH "${RLENS_PACKAGED_LLVM}")
  set(ZLIB_USE_STATIC_LIBS ON)
endif()
# Without this test CMake would quietly move on to any other LLVM on the machine.
if(NOT EXISTS "${LLVM_DIR}/LLVMConfig.cmake")
  message(FATAL_ERROR "There is no LLVMConfig.cmake in ${LLVM_DIR}. ${remedy}")
endif()
find_package(LLVM REQUIRED CONFIG PATHS "${LLVM_DIR}" NO_DEFAULT_PATH)
if(NOT LLVM_VERSION_MAJOR EQUAL RLENS_LLVM_MAJOR)
  message(FATAL_ERROR "rlens-llc needs LLVM ${RLENS_LLVM_MAJOR}, but ${LLVM_DIR} holds LLVM \
${LLVM_PACKAGE_VERSION}. ${remedy}")
endif()

file(GLOB sources CONFIGURE_DEPENDS src/*.cc)
add_executable(rlens-llc ${sources})

set(components BitReader BitWriter CodeGen IRReader Linker Passes)
foreach(backend IN LISTS RLENS_BACKENDS)
  if(NOT backend MATCHES "^(X86|AArch64)$" OR NOT backend IN_LIST LLVM_TARGETS_TO_BUILD)
    message(FATAL_ERROR "RLENS_BACKENDS names ${backend}; it takes X86 and AArch64, and this LLVM \
has ${LLVM_TARGETS_TO_BUILD}. Install mlc-llvm-static[all], or shorten RLENS_BACKENDS.")
  endif()
  list(APPEND components ${backend}CodeGen ${backend}AsmParser ${backend}Desc ${backend}Info)
  target_compile_definitions(rlens-llc PRIVATE RLENS_WITH_${backend})
endforeach()
llvm_map_components_to_libnames(libraries ${components})

# Parsing LLVM's headers is most of the build, so a unity build does it once.
set_target_properties(rlens-llc PROPERTIES CXX_STANDARD 17 UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(rlens-llc SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
target_compile_options(rlens-llc PRIVATE -O1 -Wall $<$<NOT:$<BOOL:${LLVM_ENABLE_RTTI}>>:-fno-rtti>)
# Some of LLVM's structures have other fields without NDEBUG, so it must be as LLVM was built.
target_compile_definitions(rlens-llc PRIVATE $<$<NOT:$<BOOL:${LLVM_ENABLE_ASSERTIONS}>>:NDEBUG>)
target_link_libraries(rlens-llc PRIVATE ${libraries})
target_link_options(rlens-llc PRIVATE -s -Wl,--gc-sections)
