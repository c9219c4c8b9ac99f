# As in the program, a sanitizer keeps its own operator new.
if(NOT FARBLOCK_SANITIZE)
  farblock_test(padded_new SOURCES padded_new_test.cpp ${PROJECT_SOURCE_DIR}/src/cli/padded_new.cpp)
endif()
