#!/usr/bin/env bash
# Builds the CPU image without a Docker engine or a registry, and trains in it under buildah and Apptainer.
# Needs root, buildah, debootstrap and apptainer. Further arguments go to `buildah build`.
# Without overlayfs, set STORAGE_DRIVER=vfs, which copies every layer in full.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
chmod 755 "$scratch"
export BUILDAH_ISOLATION=chroot
buildah() { command buildah --root "$scratch/storage" --storage-driver "${STORAGE_DRIVER:-overlay}" "$@"; }
trap 'buildah rm --all >/dev/null; rm -rf "$scratch"' EXIT

debootstrap --variant=minbase --include=ca-certificates bookworm "$scratch/base" >"$scratch/debootstrap.log"
# Behind a proxy, pip must trust what this machine trusts.
cp -R /usr/local/share/ca-certificates "$scratch/base/usr/local/share/"
chroot "$scratch/base" update-ca-certificates >/dev/null
printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n' >"$scratch/base/etc/pip.conf"
base=$(buildah from scratch)
buildah add --quiet "$base" "$scratch/base" /
buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$base"
buildah commit --quiet --rm "$base" localhost/base

buildah build --build-arg VARIANT=cpu --build-arg CPU_BASE=localhost/base --build-arg COMPILERS=2 \
    --tag localhost/hvdtrain "$@" --file "$project/docker/Dockerfile" "$project"
container=$(buildah from localhost/hvdtrain)
root=$(buildah mount "$container")
mkdir -m 777 "$scratch/work"
cd "$scratch/work"
train=(hvdtrain launch -np 2 --config mnist.yaml --offline --num-workers 1 --global-batch-size 64)
finished() { grep -q '"status": "finished"' "$1/summary.json" && grep -q '"world_size": 2' "$1/summary.json"; }

# A uid without a name or a home, which can write nowhere in the image, and Docker's small /dev/shm.
buildah run --user 12345:12345 --volume "$PWD:/work" --mount type=tmpfs,target=/dev/shm,tmpfs-size=64m \
    "$container" -- "${train[@]}" --run-dir /work/buildah
finished buildah

buildah run --volume "$PWD:/work" "$container" -- \
    hvdtrain train --config mnist.yaml --offline --compile --max-steps 1 --run-dir /work/compiled

# Apptainer mounts the root read-only.
apptainer exec --no-privs --env PREPEND_PATH=/opt/hvdtrain/bin "$root" "${train[@]}" --run-dir "$PWD/apptainer"
finished apptainer
echo "The image trains under buildah and under Apptainer."
