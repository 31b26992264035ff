# Gives the compute capabilities that QUANTERN_ARCHITECTURES stands for, such as "80;90".
function(resolve_architectures result)
  set(chosen ${QUANTERN_ARCHITECTURES})
  if(chosen STREQUAL "release")
    set(chosen 80 89 90 100 120)
  elseif(chosen STREQUAL "native")
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
      OUTPUT_VARIABLE cards RESULT_VARIABLE failed ERROR_QUIET)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" chosen "${cards}")
    list(FILTER chosen EXCLUDE REGEX "^[0-7]\\.")
    if(failed OR NOT chosen)
      set(chosen 90)
    endif()
  endif()
  string(REPLACE "," ";" chosen "${chosen}")
  string(REPLACE "." "" chosen "${chosen}")
  list(REMOVE_DUPLICATES chosen)
  if(NOT chosen MATCHES "^[0-9]+(;[0-9]+)*$" OR chosen MATCHES "(^|;)[0-7]?[0-9](;|$)")
    message(FATAL_ERROR "QUANTERN_ARCHITECTURES is '${QUANTERN_ARCHITECTURES}', expected native, "
      "release, or compute capabilities from 80 up, such as 80,90")
  endif()
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

# Has nvcc compile `target` to machine code for each of the capabilities that follow.
function(target_architectures target)
  foreach(capability ${ARGN})
    string(REGEX REPLACE "^90$" "90a" name ${capability})
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_${name},code=sm_${name}>")
  endforeach()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
endfunction()
