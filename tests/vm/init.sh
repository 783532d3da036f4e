#!/bin/busybox sh
# The guest's first process: records each case in /cases, writes the results to the disk and powers off.
/bin/busybox mkdir -p /proc /sys /dev /tmp /results /sbin /usr/bin /usr/sbin
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
echo root:x:0:0::/tmp:/bin/sh >/etc/passwd
export PATH=/usr/bin:/bin:/usr/sbin:/sbin HOME=/tmp

# Waits for a line that starts with $1 in the file $2, for as long as process $3 lives.
wait_for() {
    until grep -qs "^$1" "$2"; do
        kill -0 "$3" 2>/dev/null || return 1
        sleep 0.2
    done
}

attach() {
    mkfifo go
    $job record.jsonl <go >job.log 2>&1 &
    job_pid=$!
    exec 3>go
    rm go
    if wait_for ready job.log $job_pid; then
        $tracer --pid $job_pid >summary.txt 2>tracer.log 3>&- &
        tracer_pid=$!
        wait_for 'tracing ' tracer.log $tracer_pid
        exec 3>&-
        wait $tracer_pid
        echo $? >tracer.status
    fi
    exec 3>&-
    wait $job_pid
    echo $? >job.status
}

launch() {
    $tracer -- $job record.jsonl </dev/null >summary.txt 2>tracer.log
    echo $? | tee job.status >tracer.status
}

uname -m >/results/arch
uname -r >/results/kernel
memscope-trace doctor >/results/doctor.txt 2>&1

for case in $(cat /cases); do
    started=$(date +%s)
    IFS=. read -r name how bpf <<END
$case
END
    job=/jobs/$name/job
    [ -x "$job" ] || job="python3 $job"
    tracer="timeout -s KILL 900 memscope-trace --output trace --bpf $bpf"
    mkdir "/results/$case"
    (cd "/results/$case" && export LD_LIBRARY_PATH="/jobs/$name" && $how)
    echo "guest: $case: $(($(date +%s) - started)) s"
done

dmesg >/results/dmesg.txt
depmod
modprobe virtio_pci
modprobe virtio_blk
tar -cf /dev/vda -C /results .
sync
poweroff -f
