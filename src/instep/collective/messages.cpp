#include "instep/collective/messages.hpp"

namespace instep::collective {
namespace {

bool addressed(const Request& recv, Rank sender, const journal::Call& send) {
  return recv.call.parts == send.parts && (recv.call.root == sender || recv.call.root == journal::kAnyRank);
}

}  // namespace

Messages::Messages(const Segment& segment, Rank rank) : segment_(segment), rank_(rank) {}

void Messages::add(Request& request) {
  for (auto rank = static_cast<Rank>(peers_.size()); rank < segment_.ranks(); ++rank) {
    peers_.push_back({.out = Channel(segment_, rank_, rank), .in = Channel(segment_, rank, rank_)});
  }
  ++pending_;
  if (request.call.op == journal::Op::send) {
    Peer& peer = peers_[request.call.root];
    peer.offered[next_message_] = &request;
    peer.unsent.push_back({.kind = Frame::Kind::offer, .message = next_message_++, .call = request.call});
    return;
  }
  const auto offer = std::ranges::find_if(offers_, [&](const Offer& candidate) {
    return addressed(request, candidate.sender, candidate.frame.call);
  });
  if (offer == offers_.end()) {
    posted_.push(request);
  } else {
    accept(request, *offer);
    offers_.erase(offer);
  }
}

void Messages::accept(Request& request, const Offer& offer) {
  request.source = offer.sender;
  if (compare(offer.frame.call, request.call) == journal::Agreement::mismatch) {
    refused_.push(request);
    return;
  }
  Peer& peer = peers_[offer.sender];
  peer.unsent.push_back({.kind = Frame::Kind::accept, .message = offer.frame.message});
  peer.receiving.push_back({&request, offer.frame.message, offer.frame.call.bytes()});
}

bool Messages::advance(RequestQueue& ended) {
  if (idle()) {
    return false;
  }
  const std::size_t pending = pending_;
  // Each flag is read before the rings, since a rank may write its last frame and leave at once.
  const Cause broken = segment_.broken();
  bool moved = false;
  int departures = 0;
  for (Rank rank = 0; rank < segment_.ranks(); ++rank) {
    const bool departed = segment_.departed(rank);
    const bool read = read_from(rank, ended);
    if (departed && !read) {
      fail_peer(rank, segment_.departure_of(rank), ended);
      ++departures;
    } else if ((!broken && write_to(peers_[rank], ended)) || read) {
      segment_.bell(rank).ring();
      moved = true;
    }
  }
  while (Request* request = refused_.pop()) {
    segment_.break_group({Reason::mismatch, rank_});
    end(*request, {Reason::mismatch, request->source}, ended);
  }
  if (!moved && broken) {
    fail_all(broken, ended);
  } else if (!moved && departures > 0 && departures == segment_.ranks() - 1) {
    fail_all(segment_.departure_of(journal::kAnyRank), ended);
  }
  return moved || pending_ != pending;
}

bool Messages::read_from(Rank rank, RequestQueue& ended) {
  Peer& peer = peers_[rank];
  const std::optional<Frame> frame = peer.in.peek();
  if (!frame) {
    return false;
  }
  if (frame->kind == Frame::Kind::data) {
    // After a failure there is no buffer for it, and the frame stays for good.
    if (peer.receiving.empty() || peer.receiving.front().message != frame->message) {
      return false;
    }
    Transfer& transfer = peer.receiving.front();
    peer.in.pop(transfer.request->message.subspan(transfer.moved, frame->bytes));
    transfer.moved += frame->bytes;
    if (transfer.moved == transfer.bytes) {
      end(*transfer.request, {}, ended);
      peer.receiving.pop_front();
    }
    return true;
  }
  peer.in.pop();
  if (frame->kind == Frame::Kind::accept) {
    if (auto offered = peer.offered.extract(frame->message)) {
      peer.sending.push_back({offered.mapped(), frame->message, offered.mapped()->message.size()});
    }
  } else if (Request* recv =
                 posted_.take([&](const Request& r) { return addressed(r, rank, frame->call); })) {
    accept(*recv, {rank, *frame});
  } else {
    offers_.push_back({rank, *frame});
  }
  return true;
}

bool Messages::write_to(Peer& peer, RequestQueue& ended) {
  bool moved = false;
  for (; !peer.unsent.empty() && peer.out.write(peer.unsent.front()); peer.unsent.pop_front()) {
    moved = true;
  }
  if (peer.sending.empty()) {
    return moved;
  }
  Transfer& transfer = peer.sending.front();
  const auto written = peer.out.write({.kind = Frame::Kind::data, .message = transfer.message},
                                      transfer.request->message.subspan(transfer.moved));
  if (!written) {
    return moved;
  }
  transfer.moved += *written;
  if (transfer.moved == transfer.bytes) {
    end(*transfer.request, {}, ended);
    peer.sending.pop_front();
  }
  return true;
}

void Messages::end(Request& request, Cause cause, RequestQueue& ended) {
  request.failure.cause = cause;
  ended.push(request);
  --pending_;
}

void Messages::fail_peer(Rank rank, Cause cause, RequestQueue& ended) {
  Peer& peer = peers_[rank];
  for (const auto& [message, request] : peer.offered) {
    end(*request, cause, ended);
  }
  for (auto* transfers : {&peer.sending, &peer.receiving}) {
    for (const Transfer& transfer : *transfers) {
      end(*transfer.request, cause, ended);
    }
    transfers->clear();
  }
  peer.offered.clear();
  peer.unsent.clear();
  std::erase_if(offers_, [&](const Offer& offer) { return offer.sender == rank; });
  while (Request* recv = posted_.take([&](const Request& request) { return request.call.root == rank; })) {
    end(*recv, cause, ended);
  }
}

void Messages::fail_all(Cause cause, RequestQueue& ended) {
  for (Rank rank = 0; rank < std::ssize(peers_); ++rank) {
    fail_peer(rank, cause, ended);
  }
  for (RequestQueue* queue : {&posted_, &refused_}) {
    while (Request* recv = queue->pop()) {
      end(*recv, cause, ended);
    }
  }
}

}  // namespace instep::collective
