# Installs what an operator needs beside the program.

install(FILES systemd/farblock-target.service systemd/farblock-bridge.service
  DESTINATION lib/systemd/system)
install(FILES systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME farblock.conf)
install(FILES completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
  RENAME farblock)
install(FILES target.toml bridge.toml DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples)
install(FILES ../README.md ../CHANGELOG.md TYPE DOC)
install(DIRECTORY ../docs TYPE DOC)

find_program(SCDOC scdoc)
if(NOT SCDOC)
  message(STATUS "The manual pages are left out; they need scdoc")
  return()
endif()
foreach(page farblock.1 farblock.toml.5)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/man/${page}.scd)
  add_custom_command(OUTPUT ${page} COMMAND ${SCDOC} < ${source} > ${page} DEPENDS ${source})
  list(APPEND pages ${page})
  string(REGEX MATCH "[0-9]$" section ${page})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${page}
    DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
endforeach()
add_custom_target(farblock_manual ALL DEPENDS ${pages})
