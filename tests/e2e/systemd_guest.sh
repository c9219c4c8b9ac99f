#!/bin/bash
# In a guest: boots a Debian root that has our package, and uses its units as an operator would.
# shellcheck disable=SC2317  # The steps are called by name.
set -euo pipefail

# boot ROOT
boot() {
  cat >"$1/etc/systemd/system/check.service" <<UNIT
[Unit]
SuccessAction=exit-force
FailureAction=exit-force
[Service]
Type=oneshot
ExecStart=/bin/bash /srv/systemd_guest.sh check $GUEST_RDMA_ADDR
StandardOutput=append:/srv/check.log
StandardError=inherit
UNIT
  unshare --mount --pid --fork bash "$0" become_init "$1" || true
  cat "$1/srv/check.log"
}

become_init() {
  mount --bind "$1" "$1"
  mount --rbind /dev "$1/dev"
  cd "$1"
  mount --move . /
  # Credentials reach a service only through shared mounts.
  exec chroot . env container=test sh -c \
    'mount --make-rshared / && exec /lib/systemd/systemd --unit=check.service'
}

# check RDMA_ADDRESS
check() {
  trap 'journalctl --no-pager -n 40 -u "farblock-*"' ERR
  set -Ex
  # As shipped.
  systemctl start farblock-target farblock-bridge
  farblock bench vhost:/run/farblock/bridge/scratch.sock --pattern randrw --verify --seconds 1
  farblock status | tee /srv/status
  grep -q "$(systemctl show -P MainPID farblock-target)" /srv/status

  # A local disk, added by a reload.
  printf '[[disk]]\nsocket = "%s"\nfile = "%s"\nsize = "8MiB"\n' \
    /run/farblock/bridge/local.sock /var/lib/farblock/local.img >>/etc/farblock/bridge.toml
  systemctl reload farblock-bridge
  farblock resize vhost:/run/farblock/bridge/local.sock 16MiB
  farblock bench vhost:/run/farblock/bridge/local.sock --pattern randrw --verify --overwrite \
    --operations 1000
  journalctl -u farblock-bridge | grep 'state folder: /var/lib/farblock$'
  systemctl stop farblock-bridge farblock-target

  # Over RDMA, with a key that only root can read.
  farblock keygen /etc/farblock/site.key
  local daemon key="key-file = \"\$CREDENTIALS_DIRECTORY/site.key\""
  for daemon in target bridge; do
    mkdir "/etc/systemd/system/farblock-$daemon.service.d"
    printf '[Service]\nLoadCredential=site.key:/etc/farblock/site.key\n' \
      >"/etc/systemd/system/farblock-$daemon.service.d/key.conf"
  done
  cat >/etc/farblock/target.toml <<TOML
listen = ["rdma://$1"]
$key
[[volume]]
name = "vm"
file = "/var/lib/farblock/rdma.img"
size = "32MiB"
TOML
  cat >/etc/farblock/bridge.toml <<TOML
$key
[[disk]]
socket = "/run/farblock/bridge/rdma.sock"
address = "rdma://$1/vm"
TOML
  systemctl daemon-reload
  systemctl start farblock-target farblock-bridge
  farblock bench vhost:/run/farblock/bridge/rdma.sock --pattern randrw --verify --overwrite --seconds 1

  printf '[[volume]]\nname = "more"\nram = "1MiB"\n' >>/etc/farblock/target.toml
  systemctl reload farblock-target
  farblock info "rdma://$1/more" --key-file /etc/farblock/site.key
  echo nonsense >>/etc/farblock/target.toml
  if systemctl reload farblock-target; then false; fi
  farblock info "rdma://$1/more" --key-file /etc/farblock/site.key
  if journalctl -u "farblock-*" | grep io_uring; then false; fi

  systemctl stop farblock-bridge farblock-target
  [[ $(systemctl show -P Result farblock-target farblock-bridge | xargs) == "success success" ]]
  set +x
  echo passed
}

"$@"
