/* Makes a server on loopback as slow as an object store, at little cost to the cores that it shares.
 * Usage, in the served folder: slow_proxy LISTENING-DESCRIPTOR SERVER-PORT DELAY-S BYTES-A-SECOND
 *
 * Every request waits for the delay. It then answers a range of a file by itself, at the given rate,
 * because the server is Python. All other requests go to the server. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SENT_AT_ONCE = 1 << 20, BUFFER_BYTES = 16 << 10 };

static struct sockaddr_in server_address;
static double delay_s, bytes_per_s;

static void sleep_for(double seconds) { usleep(seconds * 1e6); }

static void send_at_once(int connection) {
  setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

/* Answers a request for a range of a file, and returns false for any other. */
static bool answer_range(int client, const char *request) {
  char path[1024], head[512];
  long start, last;
  const char *range = strcasestr(request, "\nrange: bytes=");
  if (!range || sscanf(strchr(range, '='), "=%ld-%ld", &start, &last) != 2) return false;
  /* The hub's links lead to /signed. */
  if (sscanf(request, "GET /signed/%1023[^? ]", path) != 1 &&
      sscanf(request, "GET /%1023[^? ]", path) != 1)
    return false;
  struct stat status;
  if (stat(path, &status) != 0 || start >= status.st_size) return false;

  long end = last < status.st_size ? last + 1 : status.st_size;
  int head_bytes = sprintf(head,
                           "HTTP/1.1 206 Partial Content\r\nContent-Length: %ld\r\n"
                           "Content-Range: bytes %ld-%ld/%ld\r\nETag: \"%lu\"\r\n"
                           "Last-Modified: Wed, 01 Jan 2020 00:00:00 GMT\r\n\r\n",
                           end - start, start, end - 1, status.st_size, status.st_ino);
  int file = open(path, O_RDONLY);
  for (off_t offset = start; offset < end; head_bytes = 0) {
    long count = end - offset < SENT_AT_ONCE ? end - offset : SENT_AT_ONCE;
    sleep_for(count / bytes_per_s + (head_bytes ? delay_s : 0));
    if (head_bytes) send(client, head, head_bytes, MSG_MORE);
    if (sendfile(client, file, &offset, count) <= 0) break;
  }
  close(file);
  return true;
}

/* A client sends a request's head in one piece, and only after the last answer. */
static void *serve(void *connection) {
  int client = (intptr_t)connection, server = -1;
  char buffer[BUFFER_BYTES + 1];
  send_at_once(client);
  /* Some congestion controls would pace the connection a second time. */
  setsockopt(client, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
  for (;;) {
    struct pollfd ends[] = {{.fd = client, .events = POLLIN}, {.fd = server, .events = POLLIN}};
    bool is_request = server < 0 || (poll(ends, 2, -1) > 0 && ends[0].revents);
    ssize_t count = read(is_request ? client : server, buffer, BUFFER_BYTES);
    if (count <= 0) break;
    buffer[count] = '\0';
    if (is_request && answer_range(client, buffer)) continue;
    if (server < 0) {
      send_at_once(server = socket(AF_INET, SOCK_STREAM, 0));
      if (connect(server, (struct sockaddr *)&server_address, sizeof server_address) != 0) break;
    }
    sleep_for(is_request ? delay_s : count / bytes_per_s);
    if (write(is_request ? server : client, buffer, count) != count) break;
  }
  close(client);
  close(server);
  return NULL;
}

int main(int count, char **arguments) {
  if (count != 5) return 2;
  int listener = atoi(arguments[1]);
  server_address = (struct sockaddr_in){.sin_family = AF_INET,
                                        .sin_port = htons(atoi(arguments[2])),
                                        .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  delay_s = atof(arguments[3]);
  bytes_per_s = atof(arguments[4]);
  signal(SIGPIPE, SIG_IGN);
  for (intptr_t client; (client = accept(listener, NULL, NULL)) >= 0;) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve, (void *)client) != 0) break;
    pthread_detach(thread);
  }
  perror("slow_proxy");
  return 1;
}
