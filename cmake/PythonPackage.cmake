# Sets `result` to the folder of a Python package, without importing it.
function(find_python_package module distribution result)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('${module}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder
    OUTPUT_STRIP_TRAILING_WHITESPACE
    ERROR_QUIET)
  if(NOT folder)
    message(FATAL_ERROR "The build needs `${Python_EXECUTABLE} -m pip install ${distribution}`")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()
