# How a layer of src/ becomes a target, and the options that all our code is built with.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# Every preset but `debug` compiles a target's files together: the headers are read once, which is
# several times faster, and calls within a layer can be inlined. So names in unnamed namespaces
# must differ within a layer.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 24)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_C_FLAGS_RELEASE "-O2 -DNDEBUG")

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    -fno-semantic-interposition
                    $<$<COMPILE_LANGUAGE:CXX>:-Wnon-virtual-dtor>
                    $<$<COMPILE_LANGUAGE:C>:-Wpedantic>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 reports overlaps that do not exist inside std::string, and cannot see through expected.
  add_compile_options(-Wno-restrict -Wno-maybe-uninitialized)
endif()
if(FARBLOCK_WERROR)
  add_compile_options(-Werror)
endif()
if(FARBLOCK_SANITIZE)
  add_compile_options(-fsanitize=${FARBLOCK_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer
                      # Fences pair with another process, which ThreadSanitizer cannot follow.
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${FARBLOCK_SANITIZE})
endif()
if(FARBLOCK_SANITIZE MATCHES undefined)
  # Its tables hold millions of pointers, and relocating them would double the cost of each start.
  add_link_options($<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-no-pie>)
endif()

# farblock_layer(NAME [USES layer...] [LIBRARIES library...] [PLUGINS folder...])
#
# Makes the static library farblock_NAME of the .cpp files in and below the current folder, but for
# the PLUGINS folders, which build themselves. A layer sees src/ only through links to its own
# folder and to those it uses, so an include that points upwards does not compile.
function(farblock_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES;LIBRARIES;PLUGINS")
  file(GLOB_RECURSE sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *.cpp)
  foreach(folder ${arg_PLUGINS})
    list(FILTER sources EXCLUDE REGEX "^${folder}/")
  endforeach()
  add_library(farblock_${name} STATIC ${sources})
  set(view ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${view})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${view}/${name} SYMBOLIC)
  target_include_directories(farblock_${name} PUBLIC ${view})
  list(TRANSFORM arg_USES PREPEND farblock_)
  target_link_libraries(farblock_${name} PUBLIC ${arg_USES} PRIVATE ${arg_LIBRARIES})
  foreach(folder ${arg_PLUGINS})
    add_subdirectory(${folder})
  endforeach()
endfunction()
