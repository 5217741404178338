# shellcheck shell=bash
# Sourced by the scripts that use .venv. It has a ROS of its own, whose libraries must not mix with those of a ROS that
# the shell has sourced.
for variable in PATH PYTHONPATH LD_LIBRARY_PATH CMAKE_PREFIX_PATH; do
  IFS=: read -ra entries <<<"${!variable:-}"
  IFS=: read -ra prefixes <<<"${AMENT_PREFIX_PATH:-}"
  kept=
  for entry in "${entries[@]}"; do
    for prefix in "${prefixes[@]}"; do
      [[ $prefix && $entry/ == "${prefix%/}"/* ]] && continue 2
    done
    kept+=${kept:+:}$entry
  done
  if [[ $kept ]]; then export "$variable=$kept"; else unset "$variable"; fi
done
unset AMENT_PREFIX_PATH RMW_IMPLEMENTATION
