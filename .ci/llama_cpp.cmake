# Read at the start of llama.cpp's own project, to shorten its build. ggml, which does all the arithmetic, keeps its
# flags. libllama loads files and lays out graphs, so take published timings from an ordinary build.
set(LLAMA_BUILD_COMMON OFF)
cmake_language(DEFER CALL target_compile_options llama PRIVATE -O1)
