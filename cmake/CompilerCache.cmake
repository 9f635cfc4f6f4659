# Compiles through ccache, if it is installed and no launcher is set; an empty one turns it off.
find_program(TENFUSE_CCACHE ccache)
if(TENFUSE_CCACHE AND PROJECT_IS_TOP_LEVEL AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  # Relative paths let clones share the cache. In depend mode a miss costs no run of the
  # preprocessor, and without that sloppiness nothing is cached that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_DEPEND=1
      CCACHE_SLOPPINESS=pch_defines,time_macros ${TENFUSE_CCACHE})
endif()
