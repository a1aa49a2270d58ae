/* Gets a file from ckpttui as an open fd, since the process may not see its folder. */
#include "image.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static int sockets[2] = {-1, -1};

static void close_sockets(void)
{
    for (size_t i = 0; i < 2; i++) {
        if (sockets[i] >= 0)
            close(sockets[i]);
        sockets[i] = -1;
    }
    status->store.socket_fd = 0;
}

/* ckpttui borrows one end with pidfd_getfd(), and sends the file through it. */
void offer_socket(void)
{
    close_sockets();
    if (socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, sockets) == 0)
        status->store.socket_fd = (uint64_t)sockets[0];
}

static int receive(void)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    char byte;
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1,
                             .msg_control = control, .msg_controllen = sizeof control};
    if (recvmsg(sockets[1], &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0)
        return -1;
    int fd = -1;
    errno = EMFILE; /* the one reason for a message to arrive without its fd */
    if (CMSG_FIRSTHDR(&message))
        memmove(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof fd);
    return fd;
}

/* Where ptrace is restricted the socket cannot be borrowed, but the same user can open this. */
static int reopen(uint64_t pid_and_fd)
{
    char path[48];
    snprintf(path, sizeof path, "/proc/%u/fd/%u", (unsigned)(pid_and_fd >> 32),
             (unsigned)pid_and_fd);
    return open(path, O_RDWR | O_DIRECT | O_CLOEXEC);
}

void take_file(uint64_t pid_and_fd, void (*keep)(int fd))
{
    int fd = !keep ? (errno = EEXIST, -1) : pid_and_fd ? reopen(pid_and_fd) : receive();
    status->store.disk_error = fd < 0 ? (uint64_t)errno : 0;
    close_sockets();
    if (fd >= 0)
        keep(fd);
}
