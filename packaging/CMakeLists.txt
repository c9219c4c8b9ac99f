# Installs what an operator needs beside the program.

install(FILES systemd/farblock-target.service systemd/farblock-bridge.service
  DESTINATION lib/systemd/system)
install(FILES systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME farblock.conf)
install(FILES completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
  RENAME farblock)
install(FILES target.toml bridge.toml DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples)
install(FILES ../README.md ../CHANGELOG.md TYPE DOC)
install(DIRECTORY ../docs TYPE DOC)

add_subdirectory(man)
