# Read at the start of llama.cpp's own project, to shorten its build. ggml, which does all the arithmetic, keeps its
# flags. libllama loads files and lays out graphs, so take published timings from an ordinary build.
set(LLAMA_BUILD_COMMON OFF)
cmake_language(DEFER CALL target_compile_options llama PRIVATE -O1)
# GCC 12 drops the stores that fill AMX's tile configuration as dead, and the first tile instruction is then SIGILL.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    cmake_language(
        DEFER CALL set_source_files_properties ${PROJECT_SOURCE_DIR}/ggml/src/ggml-cpu/amx/mmq.cpp
        TARGET_DIRECTORY ggml-cpu PROPERTIES COMPILE_OPTIONS "-fno-tree-dse;-fno-dse"
    )
endif()
