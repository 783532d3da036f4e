/* confine COMMAND...: runs a command under a seccomp filter that, like a container's, refuses calls it does not know. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char **words) {
    /* REFUSE=bpf stands for a kernel without BPF. Otherwise it is the gap that holds x86-64's uretprobe call. */
    int no_bpf = getenv("REFUSE") != NULL;
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, no_bpf ? SYS_bpf : 335, 0, 2),
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, no_bpf ? SYS_bpf : 423, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    if (count < 2 || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) return 1;
    execvp(words[1], words + 1);
    return 1;
}
