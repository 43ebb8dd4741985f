/* Handing a socket the pages of some buffers rather than a copy of them, by way of a pipe. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/uio.h>
#include <unistd.h>

#define MAX_BUFFERS 64
#define PIPE_BYTES (1 << 20)

/* Returns the count that the socket took. `error` is the socket's, or -1 if pages cannot be lent. */
static ssize_t pour(int socket, const int *pipe, struct iovec *left, Py_ssize_t count, int *error)
{
    ssize_t sent = 0;
    while (count) {
        if (!left->iov_len) {
            left++, count--;
            continue;
        }
        ssize_t piped = vmsplice(pipe[1], left, 1, SPLICE_F_NONBLOCK);
        if (piped <= 0) {
            *error = -1;
            break;
        }
        ssize_t taken = splice(pipe[0], NULL, socket, NULL, (size_t)piped, SPLICE_F_NONBLOCK);
        if (taken < 0)
            *error = errno;
        sent += Py_MAX(taken, 0);
        if (taken < piped)
            break;
        left->iov_base = (char *)left->iov_base + piped;
        left->iov_len -= (size_t)piped;
    }
    return sent;
}

/* The pipe lives for one call: the kernel charges a user for pipes, and then shrinks all new ones. */
static ssize_t lend_vectors(int socket, struct iovec *vectors, Py_ssize_t count, int *error)
{
    int pipe[2];
    if (pipe2(pipe, O_CLOEXEC)) {
        *error = -1;
        return 0;
    }
    /* splice has no MSG_NOSIGNAL, and the program may not ignore SIGPIPE. */
    sigset_t broken, before;
    sigemptyset(&broken);
    sigaddset(&broken, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken, &before);
    ssize_t sent = 0;
    if (fcntl(pipe[1], F_SETPIPE_SZ, PIPE_BYTES) < 0)
        *error = -1;
    else
        sent = pour(socket, pipe, vectors, count, error);
    if (!sigismember(&before, SIGPIPE)) {
        sigtimedwait(&broken, NULL, &(struct timespec){0, 0});
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    close(pipe[0]);
    close(pipe[1]);
    return sent;
}

static PyObject *lend(PyObject *module, PyObject *args)
{
    int socket, error = 0;
    PyObject *buffers, *result = NULL;
    if (!PyArg_ParseTuple(args, "iO!", &socket, &PyTuple_Type, &buffers))
        return NULL;
    Py_buffer views[MAX_BUFFERS];
    struct iovec vectors[MAX_BUFFERS];
    Py_ssize_t count = Py_MIN(PyTuple_GET_SIZE(buffers), MAX_BUFFERS), held = 0, sent;
    for (; held < count; held++) {
        if (PyObject_GetBuffer(PyTuple_GET_ITEM(buffers, held), &views[held], PyBUF_SIMPLE))
            goto done;
        vectors[held] = (struct iovec){views[held].buf, (size_t)views[held].len};
    }
    Py_BEGIN_ALLOW_THREADS
    sent = lend_vectors(socket, vectors, count, &error);
    Py_END_ALLOW_THREADS
    if (error == ECONNRESET || error == EPIPE || error == ETIMEDOUT) {
        errno = error;
        PyErr_SetFromErrno(PyExc_OSError);
    } else if (sent || !error || error == EAGAIN) {
        result = PyLong_FromSsize_t(sent);
    } else {
        result = Py_NewRef(Py_None);
    }
done:
    while (held)
        PyBuffer_Release(&views[--held]);
    return result;
}

static PyMethodDef methods[] = {
    {"lend", lend, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_lending", NULL, 0, methods};

PyMODINIT_FUNC PyInit__lending(void)
{
    return PyModuleDef_Init(&definition);
}
