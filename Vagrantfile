# Runs the tests on each distribution's own kernel: `vagrant up debian`, `ubuntu` or `fedora`.
# After a change: `vagrant rsync NAME && vagrant provision NAME --provision-with test`.

APT = "apt-get update -q && DEBIAN_FRONTEND=noninteractive apt-get install -qy " \
      "acl attr build-essential curl git nodejs procps python3 tmux vim"
DNF = "dnf install -qy acl attr curl gcc git make nodejs procps-ng python3 tmux util-linux vim-enhanced"

MACHINES = {
  "debian" => ["debian/bookworm64", APT],
  "ubuntu" => ["bento/ubuntu-24.04", APT],
  "fedora" => ["bento/fedora-latest", DNF],
}.freeze

Vagrant.configure("2") do |config|
  config.vm.synced_folder ".", "/vagrant", type: "rsync", rsync__exclude: ["target/", ".git/"]
  %w[virtualbox libvirt].each do |name|
    config.vm.provider name do |provider|
      provider.cpus = 2
      provider.memory = 4096
    end
  end

  MACHINES.each do |name, (box, install)|
    config.vm.define name do |machine|
      machine.vm.box = box
      machine.vm.provision "tools", type: "shell", inline: <<~SHELL
        set -euo pipefail
        #{install}
        curl --proto =https -fsS https://sh.rustup.rs | sh -s -- -y --profile minimal
      SHELL
      # As root, so that each test runs both as root and as an ordinary user.
      machine.vm.provision "test", type: "shell", inline: <<~SHELL
        set -eu
        sysctl kernel.yama.ptrace_scope=1
        . /root/.cargo/env
        cd /vagrant
        cargo run -q -- doctor
        cargo test --no-fail-fast
      SHELL
    end
  end
end
